"""Independent pieces of work on the CPU's cores, with the same bits on any number of them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from fedquad_flwr.evaluation.heartbeat import Heartbeat

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


@contextmanager
def single_threaded_ops() -> Iterator[None]:
    """Within it, the caller's budget of threads is a pool for `side_by_side`, and no op is shared.

    Threads that share an op spin at its end until all are there. On busy cores one of them is
    seldom running, so each small op takes a time slice of the scheduler in place of microseconds.
    """
    budget = torch.get_num_threads()
    if budget == 1:  # as it is within this, too
        yield
        return
    pool = ThreadPoolExecutor(budget, initializer=use_threads, initargs=(1,))
    outer = _pool.set(pool)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        pool.shutdown(cancel_futures=True)
        _pool.reset(outer)
        torch.set_num_threads(budget)  # which is also the default of threads made later


def side_by_side(
    work: Callable[[Piece], Result], pieces: Sequence[Piece], device: torch.device, doing: str = ""
) -> list[Result]:
    """`work` on each piece, without gradients, on as many threads as the caller's budget.

    Each piece gets one intra-op thread. That is faster than sharing a piece among the cores, and
    the order of its sums doesn't depend on how many there are. If it is slow, the log says how
    far `doing` has come.
    """
    with single_threaded_ops():
        return list(_results(work, pieces, device, doing))


def summed(
    work: Callable[[Piece], Sequence[Tensor]],
    pieces: Sequence[Piece],
    device: torch.device,
    doing: str = "",
) -> list[Tensor]:
    """The float64 totals of what `side_by_side` would give, which is never held all at once."""
    with single_threaded_ops():
        results = _results(work, pieces, device, doing)
        totals = [each.double() for each in next(results)]
        for result in results:
            for total, each in zip(totals, result, strict=True):
                total += each
    return totals


def use_threads(count: int) -> None:
    """Give a new thread this many intra-op threads."""
    torch.get_num_threads()  # a thread's first call takes the default, and would undo the next line
    torch.set_num_threads(count)


def _results(
    work: Callable[[Piece], Result], pieces: Sequence[Piece], device: torch.device, doing: str
) -> Iterator[Result]:
    pool, heartbeat = _pool.get(), Heartbeat()
    apply = pool.map if pool and device.type == "cpu" else map
    for done, result in enumerate(apply(torch.no_grad()(work), pieces), 1):
        if doing:
            heartbeat.say(f"{doing}: {done / len(pieces):.0%}")
        yield result
