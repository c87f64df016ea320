"""The memory budget of a process: how it is typed, and how it is shared out."""

import re
from dataclasses import dataclass

from matrixops.errors import Refusal

UNITS = ("B", "KB", "MB", "GB", "TB", "PB")


@dataclass(frozen=True)
class Budget:
    """Every share of --memory, in bytes."""

    memory: int

    @property
    def held_input(self) -> int:
        """The blocks of an estimator that has no run folder."""
        return self.memory // 2

    @property
    def resident(self) -> int:
        """The outputs of a fused fit's jobs, from one job to the next."""
        return self.memory * 3 // 8


def parse_size(text: str) -> int:
    """Bytes in `1GB`, `1.5 g` or `512MiB`. Units are powers of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMGTP])I?)?B?", text.strip().upper())
    if not match or float(match[1]) == 0:
        raise Refusal(f"{text!r} is not a size. Write it like 512MB or 2GB.")
    return int(float(match[1]) * 1024 ** UNITS.index(f"{match[2] or ''}B"))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{size / 1024**power:.4g} {UNITS[power]}"
