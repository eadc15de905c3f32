"""Settings of glibc's allocator. Fresh memory costs a fault a page, and reused memory none."""

import ctypes
import platform
from functools import cache

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -2, -3, -4, -8  # of malloc.h


@cache  # so that it doesn't undo `keep_all_freed_memory`
def keep_freed_memory() -> None:
    """Have glibc reuse a step's buffers, where it would unmap them and fault them in again."""
    _set({MMAP_THRESHOLD: 32 << 20, TRIM_THRESHOLD: 256 << 20, TOP_PAD: 64 << 20})


def keep_all_freed_memory() -> None:
    """The same for buffers of any size, as Flower's copies of a model. The process never shrinks.

    Call it before starting threads: only the first arena can hold a buffer of over 64 MB.
    """
    keep_freed_memory()
    _set({MMAP_MAX: 0, TRIM_THRESHOLD: -1, ARENA_MAX: 1})


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
