"""A .npy file of images that is being written.

It is read and written as a plain file: a full disk is then an error, where a mapped file gives
SIGBUS.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

BATCH_IMAGES = 1024
BATCH_BYTES = 2**22


class PixelFile:
    def __init__(self, path: Path, shape: tuple[int, int, int]) -> None:
        self.shape, self._bytes = shape, math.prod(shape)
        self._file = path.open("w+b")
        self._write_header(0)
        self._start = self._file.tell()

    def write(self, row: int, pixels: np.ndarray) -> None:
        self._file.seek(self._start + row * self._bytes)
        self._file.write(pixels.data)

    def read(self, row: int, count: int = 1) -> np.ndarray:
        self._file.flush()
        data = os.pread(self._file.fileno(), count * self._bytes, self._start + row * self._bytes)
        return np.frombuffer(data, np.uint8).reshape(-1, *self.shape)

    def batches(self, count: int) -> Iterator[tuple[slice, np.ndarray]]:
        """The first `count` images, with their rows."""
        step = max(1, min(BATCH_IMAGES, BATCH_BYTES // self._bytes))
        for row in range(0, count, step):
            pixels = self.read(row, min(step, count - row))
            yield slice(row, row + len(pixels)), pixels

    def keep(self, count: int) -> None:
        """Make it a whole file of the first `count` images."""
        self._write_header(count)  # NumPy pads a header so that its length doesn't depend on this
        self._file.truncate(self._start + count * self._bytes)

    def close(self) -> None:
        self._file.close()

    def _write_header(self, count: int) -> None:
        self._file.seek(0)
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *self.shape)}
        write_array_header_1_0(self._file, header)
