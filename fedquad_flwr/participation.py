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


def select(cfg: Config, sizes: np.ndarray, round_: int) -> list[int]:
    """A uniform draw, without replacement, from the clients that have images."""
    eligible = np.flatnonzero(sizes)
    count = min(clients_per_round(cfg.participation, len(sizes)), len(eligible))
    drawn = generator(cfg.seed, "selection", round_).choice(eligible, count, replace=False)
    return sorted(drawn.tolist())


def leaves_out(cfg: Config, sizes: np.ndarray, images: int) -> bool:
    """Whether the clients that no round will select have this many images between them."""
    unselected = sizes.copy()
    for round_ in range(1, max(1, cfg.rounds) + 1):  # a run of no rounds may be extended
        unselected[select(cfg, sizes, round_)] = 0
        if unselected.sum() < images:
            return False
    return True
