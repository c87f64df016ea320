"""How kernels are compiled, and kept on disk for later processes.

numba's own cache fails where nothing is writable, trusts damaged files, lets two processes overwrite each
other's entries, and misses a change to a function in another file. So each kernel gets a KernelCache instead.
"""

import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from xxhash import xxh3_128_digest as digest

from matrixops.storage.local import private_folder

CHECKSUM_BYTES = 16


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    compiled._cache = KernelCache(function)
    return compiled


def bare_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that cannot allocate arrays, and so spends no time on counting references to them."""
    return kernel(function, _nrt=False)


class KernelCache(caching.NullCache):
    """One file for each compiled version, named by all that it depends on. There is no index to share."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.module, self.name = sys.modules[function.__module__], function.__qualname__
        self.sources = _sources_digest(self.module)  # now, because the files may change while we run

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in self._folders():
            with suppress(OSError):
                content = (folder / name).read_bytes()
                checksum, code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
                if checksum == digest(code):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # it holds addresses of this process
            return
        name, code = self._file_name(signature, result.codegen), serialize.dumps(result._reduce())
        for folder in self._folders():
            draft = folder / f"{uuid.uuid4().hex}.draft"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(digest(code) + code)
                return os.replace(draft, folder / name)
            except OSError:  # read-only or full
                with suppress(OSError):
                    draft.unlink()

    def _file_name(self, signature: Any, codegen: Any) -> str:
        tools = sys.implementation.cache_tag, numba.__version__, codegen.magic_tuple()
        key = repr((self.module.__name__, self.sources, [str(kind) for kind in signature], tools))
        return f"{self.name}-{digest(key.encode()).hex()}.kernel"

    def _folders(self) -> Iterator[Path]:
        """Where kernels may be, best first. If none is writable, each process compiles its own."""
        if numba.config.CACHE_DIR:
            yield Path(numba.config.CACHE_DIR, "factorflow")
            return
        yield Path(self.module.__file__ or "").with_name("__pycache__")
        with suppress(RuntimeError):  # the user has no home
            yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "factorflow")
        with suppress(OSError):
            yield private_folder("kernels")


def _sources_digest(module: ModuleType) -> bytes:
    """Computed once for each import of the module. A reload gives it a new spec."""
    kept = vars(module.__spec__ or module)  # a script has no spec
    return kept.get("__digest__") or kept.setdefault("__digest__", _digest_afresh(module))


def _digest_afresh(module: ModuleType) -> bytes:
    """Covers the module's text, its constants, and the modules of its package that its kernels can call."""
    names = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    constants = {name: value for name, value in names.items() if isinstance(value, Number | str | tuple)}
    package = module.__name__.partition(".")[0] + "."
    imported = [sys.modules[name] for name in sorted(_imports(module)) if name.startswith(package)]
    whole = [value for value in names.values() if isinstance(value, ModuleType)]  # for `other.CONSTANT`
    parts = [_sources_digest(other) for other in imported if other in whole or _uses_numba(other)]
    return digest(b"".join([Path(module.__file__ or "").read_bytes(), repr(constants).encode(), *parts]))


def _imports(module: ModuleType) -> set[str]:
    """The names of the modules that its globals come from."""
    return {
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
        for value in vars(module).values()
    } - {module.__name__}


def _uses_numba(module: ModuleType) -> bool:
    return any(name == __name__ or name.startswith("numba") for name in _imports(module))
