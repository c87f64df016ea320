"""Failures that are told in a line or two instead of a traceback."""

import errno
import re
from collections.abc import Mapping

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Failure(Exception):
    """The message holds the cause and the remedy."""


class Refusal(Failure, ValueError):
    """A user's mistake, which no retry can cure. Its message spells options as the command line does."""

    def for_python(self, parameters: Mapping[str, str]) -> str:
        """The message for a caller who knows each option by a parameter's name."""
        names = {flag(name): parameter for name, parameter in parameters.items()}

        def spelt(found: re.Match[str]) -> str:
            name, value = names.get(found[1], found[1]), found[2]
            return f'{name}="{value}"' if value else name

        return re.sub(r"(--[a-z0-9-]+)(?: (table\b|\S+,\S*\w))?", spelt, str(self))


class UnchosenColumns(Refusal):
    """It is not clear which columns of an input are the ids and the value."""


class NoValueColumn(UnchosenColumns):
    """An input has just two columns."""


class WorkLost(Failure):
    """An engine lost blocks that it held. The work can go on from its last checkpoint."""


class DamagedBlock(Failure):
    """A stored block is missing, cut short or fails its checksum."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is damaged."


def explain(error: BaseException | None, out: str = "") -> str | None:
    """The line or two for an error in work on `out`. None for one that is a bug, and needs its traceback."""
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return (
            f"No room to write {error.filename or out}: {error.strerror}.\n"
            "Free some space, and the same command continues the run."
        )
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}\nLower --memory or --threads, and the same command continues the run."
    return str(error) or repr(error) if isinstance(error, Failure | OSError) else None


def flag(name: str) -> str:
    """An option as the command line spells it."""
    return f"--{name.replace('_', '-')}"
