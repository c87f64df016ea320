"""The memory budget of a process: how it is typed, and every share of it.

Three stores and one job can be alive at once, and their shares add up to the budget:

    held_input 2/16 + resident 5/16 + job 9/16

What a store has no room for goes to mapped files. So work that needs more than the job's share can have the
whole budget, once the stores have spilled, and only work that needs more than that is refused.
"""

import math
import re
from dataclasses import dataclass

from matrixops.errors import Refusal

UNITS = ("B", "KB", "MB", "GB", "TB", "PB")
MB = 2**20

# Buffers up to this size count with the interpreter. A smaller budget cuts finer, but refuses no more.
FLOOR = 32 * MB
LEAST = 2**12  # that can be typed


@dataclass(frozen=True)
class Budget:
    """Every share of --memory, in bytes."""

    memory: int

    @property
    def held_input(self) -> int:
        """The blocks of an estimator that has no run folder."""
        return self.memory // 8

    @property
    def resident(self) -> int:
        """The outputs of jobs, from one job to the next: those of a fused fit, or of a small ingest."""
        return self.memory * 5 // 16

    @property
    def job(self) -> int:
        """The running job's calls and its shuffle. Between jobs, the driver's own work."""
        return self.memory * 9 // 16

    # Parts of the job's share. A run's cuts and plans follow from these, and so does the order of its sums.

    @property
    def calls(self) -> int:
        """The map or reduce calls that run at once."""
        return self.memory // 2

    @property
    def broadcast(self) -> int:
        """One factor that a job holds whole."""
        return self.memory // 8

    @property
    def factor_block(self) -> int:
        """A call holds about eight."""
        return self.memory // 32

    @property
    def data_block(self) -> int:
        return self.memory // 16

    @property
    def transposed_block(self) -> int:
        """Larger than a block of the data, because each one costs every map a record."""
        return self.memory * 3 // 16

    @property
    def chunk(self) -> int:
        """Of the input, parsed at a time."""
        return min(max(self.memory // 64, 2**16), 4 * MB)

    @property
    def bucket(self) -> int:
        """The sort of one range of rows."""
        return max(self.memory // 4, 4 * MB)

    @property
    def batch(self) -> int:
        """One array of a call that works through its block a piece at a time."""
        return min(max(self.memory // 32, 2**19), 32 * MB)

    @property
    def scored_factors(self) -> int:
        """All the factors that a scoring job holds whole."""
        return self.memory // 4

    @property
    def sgd_factors(self) -> int:
        """One block of every factor."""
        return self.memory // 4

    @property
    def sgd_file(self) -> int:
        """The cells that are stored together."""
        return min(self.memory // 32, 16 * MB)

    @property
    def limit(self) -> int:
        """The most that one piece of work can have."""
        return max(self.memory, FLOOR)

    def threads(self, peak: int) -> int:
        """How many calls of that size may run at once."""
        return max(self.calls // max(peak, 1), 1)

    def shuffle(self, running: int) -> int:
        """What calls that take so much leave of the job's share."""
        return max(self.job - running, 0)

    def require(self, need: int, what: str) -> None:
        if need > self.limit:
            raise self.refusal(need, what)

    def refusal(self, need: int, what: str) -> Refusal:
        """Asks for twice the need, because blocks grow with the budget and take up to half of it."""
        step = 1024 * MB if need > 1024 * MB else 64 * MB
        enough = math.ceil(2 * need / step) * step
        return Refusal(
            f"{what} takes about {format_size(need)}, and --memory is {format_size(self.memory)}. "
            f"Use --memory {f'{enough // 2**30}GB' if enough % 2**30 == 0 else f'{enough // MB}MB'}."
        )


def parse_size(text: str) -> int:
    """Bytes in `1GB`, `1.5 g` or `512MiB`. Units are powers of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMGTP])I?B?|B)", text.strip().upper())
    if not match:
        raise Refusal(f"{text!r} is not a size. Write it with a unit, like 512MB or 2GB.")
    if (size := int(float(match[1]) * 1024 ** UNITS.index(f"{match[2] or ''}B"))) < LEAST:
        raise Refusal(f"{text} is too little memory for any work. Use a size like 512MB or 2GB.")
    return size


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{size / 1024**power:.4g} {UNITS[power]}"
