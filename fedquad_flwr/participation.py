"""Which clients are drawn in each round. The seed and the clients' sizes alone decide it."""

import math
from fractions import Fraction

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.seeds import generator


def share_of(fraction: float, count: int) -> Fraction:
    """Exactly, by the decimal that the user wrote: 0.07 of 100 is 7."""
    return Fraction(repr(fraction)) * count


def clients_per_round(participation: float, clients: int) -> int:
    """The nearest whole number, and at least one."""
    return max(1, math.floor(share_of(participation, clients) + Fraction(1, 2)))


def draw(
    seed: int, round_: int, eligible: np.ndarray, count: int, purpose: str = "selection"
) -> list[int]:
    """A uniform draw without replacement, in ascending order."""
    return sorted(generator(seed, purpose, round_).choice(eligible, count, replace=False).tolist())


def select(cfg: Config, sizes: np.ndarray, round_: int) -> list[int]:
    """A round's clients, drawn from those that have images."""
    eligible = np.flatnonzero(sizes)
    count = min(clients_per_round(cfg.participation, len(sizes)), len(eligible))
    return draw(cfg.seed, round_, eligible, count)


def leaves_out(cfg: Config, sizes: np.ndarray, images: int) -> bool:
    """Whether the clients that no round will select have this many images between them."""
    unselected = sizes.copy()
    for round_ in range(1, max(1, cfg.rounds) + 1):  # a run of no rounds may be extended
        unselected[select(cfg, sizes, round_)] = 0
        if unselected.sum() < images:
            return False
    return True
