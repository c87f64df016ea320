"""Which files an input consists of, and what their names say about them."""

import errno
import operator
import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from urllib.parse import unquote

from matrixops.errors import Refusal
from matrixops.storage.paths import anchor, each_location, files_at, on_hdfs

COMPRESSIONS = ("gz", "bz2", "xz", "zst")
FORMATS = {name: name for name in ("mtx", "tns", "npy", "npz", "mat", "parquet", "h5ad", "jsonl", "svmlight")}
FORMATS |= {"mm": "mtx", "pq": "parquet", "h5": "h5ad", "hdf5": "h5ad", "json": "jsonl", "ndjson": "jsonl"}
FORMATS |= {"svm": "svmlight", "libsvm": "svmlight"}

BACKUP = re.compile(r".*(~|\.(bak|old|orig|swp|tmp))|#.*#", re.IGNORECASE)
# Only the log of such a table says which of its files are current.
LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg", "_spark_metadata": "Spark streaming"}
NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
COMPARISONS = {"<=": "le", ">=": "ge", "!=": "ne", "=": "eq", "<": "lt", ">": "gt"}
TENX = {"matrix.mtx": 0, "features.tsv": 1, "genes.tsv": 1, "barcodes.tsv": 2}

Keys = dict[str, str | None]


def extension(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def compression(path: str) -> str:
    return extension(path) if extension(path) in COMPRESSIONS else ""


def _unpacked(path: str) -> str:
    return posixpath.splitext(path)[0] if compression(path) else path


def plain_extension(path: str) -> str:
    """That before any compression's."""
    return extension(_unpacked(path))


def format_of(path: str) -> str:
    """By the extension; "delimited" for any that names no other format."""
    return FORMATS.get(plain_extension(path), "delimited")


def is_folder(path: str) -> bool:
    return files_at(path).status(path).is_folder


def roots(source: str) -> list[str]:
    """The files and folders that one or more paths and patterns name, each once."""
    found = {path: list(_matches(path)) for path in each_location(source)}
    if len(set(map(on_hdfs, found))) > 1:
        raise Refusal(f"Some of {source} are local and some on HDFS. Bring them together.")
    if missing := [path for path, matches in found.items() if not matches]:
        if len(missing) < len(found):
            raise Refusal(f"{missing[0]} does not exist.")
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", source)
    return list(dict.fromkeys(path for matches in found.values() for path in matches))


def _matches(pattern: str) -> Iterator[str]:
    """A file whose own name has a wildcard in it stands for itself."""
    files, (above, last) = files_at(anchor(pattern)), posixpath.split(pattern)
    if not re.search(r"[*?[]", pattern):
        yield from [pattern] * files.exists(pattern)
    elif not on_hdfs(pattern) and files.exists(pattern):
        yield pattern
    else:
        for folder in filter(is_folder, _matches(above or ".")):
            if last == "**":
                yield from _below(folder)
            else:
                names = files.names(folder) if last.startswith(("_", ".")) else _visible(folder)
                yield from (posixpath.join(folder, n) for n in names if n == last or fnmatchcase(n, last))


def _below(folder: str) -> Iterator[str]:
    yield folder
    for inner in filter(is_folder, (f"{folder}/{name}" for name in _visible(folder))):
        yield from _below(inner)


def _visible(folder: str) -> list[str]:
    """Like Hadoop, this passes over _* and .* names, unless they are those of partitions."""
    names = (name for name in files_at(folder).names(folder) if not BACKUP.fullmatch(name))
    return [name for name in names if not name.startswith(("_", ".")) or re.match(r"_\w*=", name)]


def part_files(source: str, partitions: str = "", documents: bool = False) -> list[str]:
    """The files themselves, and those in the folders and their partitions. `documents` are in any folder."""
    conditions, starts = _conditions(partitions), roots(source)
    is_one_file = starts == [source] and not is_folder(source)
    for folder in () if is_one_file else {posixpath.dirname(root) for root in starts}:
        _check_above(folder)
    found = list(
        dict.fromkeys(
            file for root in starts for file in _walk(source, root, conditions, documents, is_root=True)
        )
    )
    for key, _, _ in conditions:
        if lacking := [file for file in found if key not in keys_of(source, file)]:
            raise Refusal(f"--partitions names {key}, but {lacking[0]} is in no folder {key}=...")
    if not found:
        raise Refusal(f"{source} is empty: it holds no part files{partitions and f' with {partitions}'}.")
    if twins := sorted({_unpacked(file) for file in found if compression(file)} & set(found)):
        raise Refusal(f"{twins[0]} has a compressed twin, so its entries would count twice. Remove one.")
    if not documents and len({format_of(part) for part in found}) > 1:
        raise Refusal(
            f"The files in {source} differ in format, so they are not parts of one input. "
            "Give one of them, or a pattern such as '*.csv'."
        )
    return found


def _walk(
    source: str, path: str, conditions: list[tuple[str, str, str]], documents: bool, is_root: bool = False
) -> Iterator[str]:
    keys = keys_of(source, path, is_file := not is_folder(path))
    if not all(_holds(keys[key], sign, limit) for key, sign, limit in conditions if key in keys):
        return
    names, (above, own) = [] if is_file else files_at(path).names(path), posixpath.split(path)
    # A job that is adding a partition works beside the others, and the filter says which ones are wanted.
    if own.endswith("._COPYING_") or ("_temporary" in names and all(key in keys for key, _, _ in conditions)):
        raise Refusal(f"{path} is still being written. Try again when that has ended.")
    if is_file:
        if posixpath.exists(path) and not posixpath.isfile(path):
            raise Refusal(f"{path} is a pipe or a device, and an input is read twice. Save it as a file.")
        yield path
        return
    if not is_root and ("run.json" in names or not (documents or "=" in own)):
        raise Refusal(
            f"Among parts there can be only folders such as dt=2024-01-31, and not {path}. "
            f"If that is --out, choose one outside {above}. Otherwise give a pattern, such as '{above}/*'."
        )
    if LOGS.keys() & names:
        _check_no_log(path)
    for name in _visible(path):
        yield from _walk(source, f"{path}/{name}", conditions, documents)


def _check_above(folder: str) -> None:
    """A pattern or a partition may lie inside a table."""
    _check_no_log(folder)
    if "=" in (name := posixpath.basename(folder)) or name == "data":
        _check_above(posixpath.dirname(folder))


def _check_no_log(folder: str) -> None:
    files = files_at(folder or ".")
    for name, kind in LOGS.items():
        if not (files.exists(log := posixpath.join(folder, name)) and is_folder(log)):
            continue
        if kind != "Iceberg" or any(".metadata.json" in each for each in files.names(log)):
            raise Refusal(
                f"{folder} is a {kind} table: it holds {name}, which says what files are current. "
                "Read it with its own library, and give that frame or save it as plain Parquet."
            )


def keys_of(source: str, path: str, is_file: bool = True) -> Keys:
    """The partitions that hold a file. If `source` is one folder, those inside it."""
    below = path.removeprefix(source) if f"{path}/".startswith(f"{source}/") else path
    pairs = (name.split("=", 1) for name in below.split("/")[: -1 if is_file else None] if "=" in name)
    return {unquote(key): None if value == NO_VALUE else unquote(value) for key, value in pairs}


def _conditions(partitions: str) -> list[tuple[str, str, str]]:
    pattern = rf"\s*([^<>=!]+?)\s*({'|'.join(COMPARISONS)})\s*([^<>=]+?)\s*"
    found = [re.fullmatch(pattern, each) for each in partitions.split(",") if partitions]
    if not all(found):
        raise Refusal(
            f"--partitions takes conditions such as 'dt>=2024-01-01,region=eu', not {partitions!r}."
        )
    return [(match[1], match[2], match[3]) for match in found if match]


def _holds(value: str | None, sign: str, limit: str) -> bool:
    if value is None:
        return sign == "!="
    are_numbers = value.isdecimal() and limit.isdecimal()
    return getattr(operator, COMPARISONS[sign])(*map(int if are_numbers else str, (value, limit)))


def tenx_samples(path: str) -> dict[str, list[str]]:
    """The matrix, features and barcodes of each sample in a 10x folder. GEO tells them apart by a prefix."""
    found: dict[str, list[list[str]]] = {}
    for name in _visible(path) if is_folder(path) else []:
        for ending, place in TENX.items():
            if _unpacked(name).lower().endswith(ending):
                prefix = _unpacked(name)[: -len(ending)].strip("._-")
                found.setdefault(prefix, [[], [], []])[place].append(f"{path}/{name}")
    kinds = [[file for sample in found.values() for file in sample[place]] for place in range(3)]
    if not kinds[0] or not any(kinds[1:]):
        return {}
    if len({_unpacked(file) for file in kinds[0]}) == 1:
        found = {"": kinds}
    samples = {}
    for prefix, (matrix, genes, cells) in found.items():
        files = [matrix, genes or kinds[1], cells]  # samples may share their list of genes
        for each, name in zip(
            files, ("matrix.mtx", "features.tsv (or genes.tsv)", "barcodes.tsv"), strict=True
        ):
            if matrix and len(set(map(_unpacked, each))) != 1:
                raise Refusal(f"{path} looks like a 10x folder, but those hold exactly one {name} a sample.")
        if matrix:
            samples[f"{path}/{prefix}".rstrip("/")] = [each[0] for each in files]
    return samples
