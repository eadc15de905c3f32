"""Python's garbage collector, which takes a third of the time that importing PyTorch does."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused(own_process: bool = False) -> Iterator[None]:
    """For large imports. In an `own_process`, what exists by the end is never searched again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if own_process:
            gc.freeze()
        if was_on:
            gc.enable()
