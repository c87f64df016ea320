"""Random bits that depend only on an index, and so not on blocks or on the order of work."""

from typing import Any

import numpy as np
from numba.extending import register_jitable


@register_jitable
def scramble(bits: Any) -> Any:
    """The finaliser of SplitMix64, on uint64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
