"""Puts code on HDFS, once for each content, where YARN fetches it once for each node."""

import io
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from typing import Any, BinaryIO

from matrixops.errors import Refusal
from matrixops.storage.hdfs import connect
from matrixops.storage.paths import files_at, on_hdfs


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
