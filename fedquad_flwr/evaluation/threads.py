"""Independent pieces of work on the CPU's cores, with the same bits on any number of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Piece = TypeVar("Piece")
Result = TypeVar("Result")


def side_by_side(
    work: Callable[[Piece], Result], pieces: Sequence[Piece], device: torch.device
) -> list[Result]:
    """`work` on each piece, without gradients, on as many threads as the caller's budget.

    Each piece gets one intra-op thread. That is faster than sharing a piece among the cores, and
    the order of its sums doesn't depend on how many there are.
    """
    budget = torch.get_num_threads()
    work = torch.no_grad()(work)
    if device.type != "cpu" or budget == 1:
        return [work(piece) for piece in pieces]
    try:
        with ThreadPoolExecutor(budget, initializer=use_threads, initargs=(1,)) as pool:
            return list(pool.map(work, pieces))
    finally:
        torch.set_num_threads(budget)  # the workers also set the default of threads made later


def use_threads(count: int) -> None:
    """Give a new thread this many intra-op threads."""
    torch.get_num_threads()  # a thread's first call takes the default, and would undo the next line
    torch.set_num_threads(count)
