"""How kernels are compiled, and kept on disk for later processes."""

from numba import njit

kernel = njit(nogil=True, cache=True, error_model="numpy")
