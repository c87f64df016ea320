"""Puts code on HDFS, once for each content, where YARN fetches it once for each node."""

import io
import re
import shutil
import sys
import sysconfig
import tarfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from matrixops.errors import Refusal
from matrixops.job import Job
from matrixops.storage.hdfs import connect
from matrixops.storage.paths import files_at, on_hdfs
from tasks.engines.hadoop.worker import USER_SCRIPT

PACKAGES = ("matrixops", "tasks", "pipelines")
ROOT = Path(__file__).parents[3]


def ship(folder: str, name: str, content: bytes) -> str:
    """The URL of a file with this content. Its name ends with `name`."""
    return _upload(folder, f"{_digest(io.BytesIO(content))}-{name}", lambda: io.BytesIO(content))


def ship_environment(folder: str, path: str) -> str:
    if not files_at(path).exists(path):
        raise Refusal(f"[hadoop] environment {path} does not exist.")
    if on_hdfs(path):
        return path
    name = f"{_file_digest(path, files_at(path).status(path))}-environment"
    return _upload(folder, name + re.findall(r"(?:\.tar)?\.\w+$", path)[0], lambda: open(path, "rb"))


@cache
def _file_digest(path: str, status: object) -> str:
    with open(path, "rb") as file:
        return _digest(file)


def _digest(file: Any) -> str:
    return file_digest(file, "sha256").hexdigest()[:20]


def _upload(folder: str, name: str, source: Callable[[], BinaryIO]) -> str:
    files, url, draft = connect(folder), f"{folder}/{name}", f"{folder}/.{uuid.uuid4().hex}"
    if files.exists(url):
        return url
    try:
        files.mkdir(folder)
        with source() as content, files.create(draft) as file:
            shutil.copyfileobj(content, file)
        with suppress(FileExistsError):  # another run shipped the same
            files.rename(draft, url)
    except PermissionError:
        raise Refusal(
            f"You may not write to {folder}, where factorflow keeps its code for the cluster. "
            "Have it made for you, or set [hadoop] code_folder in luigi.cfg."
        ) from None
    finally:
        files.remove(draft)
    return url


@cache
def our_code() -> bytes:
    sources = {str(path.relative_to(ROOT)): path for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    return _archive(sources | {"__main__.py": Path(__file__).with_name("start.py")})


def user_code(job: Job) -> bytes | None:
    """The user's modules whose functions the job names, with the loaded modules that live beside them."""
    sources: dict[str, Path] = {}
    for function in filter(None, (job.mapper, job.reducer)):
        import_module(function.partition(":")[0])
    for name in set(_named_modules([job.mapper, job.reducer, job.arguments])):
        if name == "__main__":
            sources[f"{USER_SCRIPT}.py"] = script = _script()
            sources |= _sources_below(script.parent)
        elif (root := _root(name)) and not _is_installed(root):
            sources |= _sources_below(root)
    return _archive(sources) if sources else None


def _named_modules(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _named_modules(part)
    elif isinstance(value, str) and (match := re.fullmatch(r"([\w.]+):[\w.]+", value)):
        yield match[1]


def _script() -> Path:
    if not (path := getattr(sys.modules["__main__"], "__file__", None)) or not Path(path).is_file():
        raise Refusal("Hadoop cannot run a function typed into a notebook or a prompt. Move it to a module.")
    return Path(path).absolute()


def _root(name: str) -> Path | None:
    """The folder from which a module of someone else's was imported."""
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if not path or name.partition(".")[0] in (*PACKAGES, "__main__"):
        return None
    stem = Path(path).absolute().with_suffix("")
    parts, named = (stem.parent if stem.name == "__init__" else stem).parts, tuple(name.split("."))
    return Path(*parts[: -len(named)]) if parts[-len(named) :] == named else None


def _is_installed(root: Path) -> bool:
    is_standard = root.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or root.name in ("site-packages", "dist-packages")


def _sources_below(root: Path) -> dict[str, Path]:
    paths = [
        Path(sys.modules[name].__file__ or "").absolute() for name in list(sys.modules) if _root(name) == root
    ]
    return {str(path.relative_to(root)): path for path in paths}


def _archive(sources: dict[str, Path]) -> bytes:
    """The same bytes for the same sources: entries are sorted and carry no time or owner."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, path in sorted(sources.items()):
            entry, content = tarfile.TarInfo(name), path.read_bytes()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
