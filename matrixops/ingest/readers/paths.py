"""Which files an input consists of, and what their names say about them."""

import posixpath

from matrixops.errors import Refusal
from matrixops.storage.paths import files_at

COMPRESSIONS = ("gz", "bz2", "xz", "zst")
FORMATS = {"mm": "mtx", "pq": "parquet", "h5": "h5ad", "hdf5": "h5ad"} | {
    name: name for name in ("mtx", "tns", "npy", "npz", "mat", "parquet", "h5ad")
}


def extension(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def compression(path: str) -> str:
    return extension(path) if extension(path) in COMPRESSIONS else ""


def plain_extension(path: str) -> str:
    """That before any compression's."""
    return extension(posixpath.splitext(path)[0] if compression(path) else path)


def format_of(path: str) -> str:
    """By the extension; "text" for any that names no other format."""
    return FORMATS.get(plain_extension(path), "text")


def is_folder(path: str) -> bool:
    return files_at(path).status(path).is_folder


def part_files(path: str) -> list[str]:
    """The file itself, or the parts in a folder. Like Hadoop, this passes over _* and .* files."""
    if not is_folder(path):
        if posixpath.exists(path) and not posixpath.isfile(path):
            raise Refusal(f"{path} is a pipe or a device, and an input is read twice. Save it as a file.")
        return [path]
    names = files_at(path).names(path)
    if busy := [name for name in names if name == "_temporary" or name.endswith("._COPYING_")]:
        raise Refusal(f"{path} is still being written: it holds {busy[0]}. Try again when that has ended.")
    parts = [f"{path}/{name}" for name in names if not name.startswith(("_", "."))]
    if not parts:
        raise Refusal(f"{path} is empty: it holds no part files.")
    if folders := list(filter(is_folder, parts)):
        raise Refusal(
            f"A folder of parts cannot hold a folder, such as {folders[0]}. "
            f"If that is --out, choose one outside {path}. Otherwise give one file, or move the folder."
        )
    if len({format_of(part) for part in parts}) > 1:
        raise Refusal(
            f"The files in {path} differ in format, so they are not parts of one input. Give one of them."
        )
    return parts


def tenx_files(path: str) -> list[str]:
    """The matrix, features and barcodes of a 10x folder, or nothing. GEO puts a prefix on their names."""
    names = (
        [name for name in files_at(path).names(path) if not name.startswith(".")] if is_folder(path) else []
    )
    plain = {name: (posixpath.splitext(name)[0] if compression(name) else name).lower() for name in names}
    found = [
        [f"{path}/{name}" for name in names if plain[name].endswith(ending)]
        for ending in ("matrix.mtx", ("features.tsv", "genes.tsv"), "barcodes.tsv")
    ]
    if not found[0] or not any(found[1:]):
        return []
    for files, name in zip(found, ("matrix.mtx", "features.tsv (or genes.tsv)", "barcodes.tsv"), strict=True):
        if len({plain[posixpath.basename(file)] for file in files}) != 1:
            raise Refusal(f"{path} looks like a 10x folder, but those hold exactly one {name}.")
    return [files[0] for files in found]
