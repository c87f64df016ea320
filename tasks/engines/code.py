"""The source code that workers need: ours, and the user's functions that a job names."""

import io
import json
import re
import sys
import sysconfig
import tarfile
from functools import cache
from importlib import import_module
from pathlib import Path

from matrixops.errors import Refusal
from matrixops.job import Job

PACKAGES = ("matrixops", "tasks", "pipelines")
ROOT = Path(__file__).parents[2]
USER_SCRIPT = "factorflow_user_script"


@cache
def our_code() -> bytes:
    """An archive that Python can run, once it is unpacked, as a Hadoop task."""
    sources = {str(path.relative_to(ROOT)): path for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    return _archive(sources | {"__main__.py": ROOT / "tasks/engines/hadoop/start.py"})


def user_code(job: Job) -> bytes | None:
    """The user's modules whose functions the job names, with the loaded modules that live beside them."""
    for function in filter(None, (job.mapper, job.reducer)):
        import_module(function.partition(":")[0])
    named = set(re.findall(r'"([\w.]+):[\w.]+"', json.dumps([job.mapper, job.reducer, job.arguments])))
    sources: dict[str, Path] = {}
    for name in named:
        if name == "__main__":
            sources[f"{USER_SCRIPT}.py"] = script = _script()
            sources |= _sources_below(script.parent)
        elif (root := _root(name)) and not _is_installed(root):
            sources |= _sources_below(root)
    return _archive(sources) if sources else None


def as_shipped(job: Job) -> str:
    """As JSON. A worker has a __main__ of its own, and knows the driver's by another name."""
    return json.dumps(vars(job)).replace('"__main__:', f'"{USER_SCRIPT}:')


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
