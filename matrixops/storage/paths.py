"""From a path, which is local or an hdfs:// URL, to its file system."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from matrixops.errors import Refusal, flag
from matrixops.storage.files import Files
from matrixops.storage.local import LocalFiles


def on_hdfs(path: str) -> bool:
    return path.startswith("hdfs://")


def files_at(path: str) -> Files:
    if not on_hdfs(path):
        return LocalFiles()
    from matrixops.storage.hdfs import connect  # its clients are an optional extra

    return connect(path)


def each_location(several: str) -> list[str]:
    """Undoes locations()."""
    return re.split(r", (?=/|\w+://)", several)


def anchor(source: str) -> str:
    """The first location of an input, up to any wildcard. HDFS takes no other as a path."""
    return re.sub(r"(?s)/?[^/]*[*?[].*", "", each_location(source)[0]) or "/"


def locations(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Several as one string, which serves wherever the location of an input does."""
    return ", ".join(map(location, paths))


def location(path: str | os.PathLike[str]) -> str:
    """One spelling for each local path or URL."""
    if len(several := each_location(os.fspath(path))) > 1:
        return locations(several)
    with suppress(ValueError):
        scheme, rest = os.fspath(path).split("://", 1)
        if scheme == "file":
            return os.path.abspath(rest)
        return f"{scheme}://{posixpath.normpath(rest)}"
    return os.path.abspath(os.path.expanduser(path))


def check_location(name: str, path: str | os.PathLike[str] | None) -> str:
    """The location() that an option names."""
    if not path:
        raise Refusal(f"{flag(name)} is missing. Give a local path or an hdfs:// URL.")
    if "://" in (path := location(path)) and not on_hdfs(path):
        raise Refusal(f"{flag(name)} {path} is neither a local path nor an hdfs:// URL.")
    return path
