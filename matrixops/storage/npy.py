"""NumPy's .npy files, on any file system."""

from typing import BinaryIO

import numpy as np

from matrixops.storage.paths import files_at


def read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the dtype. The file is left at the first value."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


class NpyFile:
    """Reads only the header at first, since the array may be larger than memory."""

    def __init__(self, path: str) -> None:
        with files_at(path).open(path) as file:
            self.shape, _, self.dtype = read_header(file)
            self.path, self.offset = path, file.tell()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Of a matrix in C order."""
        size = self.shape[1] * self.dtype.itemsize
        with files_at(self.path).open(self.path) as file:
            file.seek(self.offset + rows.start * size)
            content = file.read((rows.stop - rows.start) * size)
        return np.frombuffer(content, self.dtype).reshape(-1, self.shape[1])
