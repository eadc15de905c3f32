"""Rules that make one update of a round's many. docs/aggregation.md shows how to write one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Protocol

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.config.parts import build_part, check_part, find_part
from fedquad_flwr.config.rules import Rule, number
from fedquad_flwr.config.schema import Config
from fedquad_flwr.participation import share_of

VALUES_AT_ONCE = 1 << 22  # bounds the working copies, however many clients a round has
MOST_FOR_KRUM = 2000  # it compares every pair of updates

_TRIM = number("at least 0 and below 0.5", lambda x: 0 <= x < 0.5)
_FAULTY = Rule(
    "null or a whole number, 0 or more", lambda x: x is None or (type(x) is int and x >= 0)
)
_SELECT = Rule("a whole number above 0", lambda x: type(x) is int and x > 0)


class Aggregator(Protocol):
    """Subclass it. The constructor's arguments come from `aggregator_settings`.

    mergeable: whether partial results can be merged, which holds if the rule needs only the
        weighted mean. Workers then add up their clients' updates, and `aggregate` gets the mean
        as its one row. Otherwise every update travels by itself, and the server holds them all.
    robust: whether it is meant to withstand bad clients. At real sites, anything that would let
        a site reach the model by another way is then refused.
    """

    mergeable: bool = False
    robust: bool = False

    def check(self, clients: int) -> None:
        """Raise ValueError, with the reason, unless it can work with this many updates."""
        return

    def aggregate(self, updates: Tensor, images: Tensor) -> Tensor:
        """The round's update, of shape (values,).

        updates: (clients, values), finite fp32 on the CPU, in order of the clients' numbers. A
            row is what a client trained less what it received: the parameters, then buffers
            such as BatchNorm's statistics, which are scaled down so as not to outweigh them.
        images: (clients,), how many images each trained on.
        """


class Mean(Aggregator):
    """FedAvg's mean, weighted by images."""

    mergeable = True

    def aggregate(self, updates: Tensor, images: Tensor) -> Tensor:
        shares = images.double()[:, None] / images.sum()
        return torch.cat([(shares * part).sum(0) for part in _columns(updates)]).float()


class Median(Aggregator):
    """Each value's median (Yin et al., 2018). Every client counts the same."""

    robust = True

    def aggregate(self, updates: Tensor, images: Tensor) -> Tensor:
        return _middle_mean(updates, cut=(len(updates) - 1) // 2)


@dataclass
class TrimmedMean(Aggregator):
    """Each value's mean without the extremes (Yin et al., 2018). Every client counts the same.

    trim: the share of the updates that is cut from each end, rounded down. The default is just
        over a third, so that it cuts one of three.
    """

    trim: Annotated[float, _TRIM] = 0.35
    robust = True

    def aggregate(self, updates: Tensor, images: Tensor) -> Tensor:
        return _middle_mean(updates, cut=math.floor(share_of(self.trim, len(updates))))


@dataclass
class Krum(Aggregator):
    """The update that lies nearest to its neighbours (Blanchard et al., 2017).

    faulty: how many bad updates it must withstand. None: the most that the round's size allows.
    select: above 1 it is Multi-Krum, the weighted mean of that many best updates.
    """

    faulty: Annotated[int | None, _FAULTY] = None
    select: Annotated[int, _SELECT] = 1
    robust = True

    def check(self, clients: int) -> None:
        if clients > MOST_FOR_KRUM:
            raise ValueError(f"it compares every pair, and takes at most {MOST_FOR_KRUM}")
        faulty = self._faulty(clients)
        if clients < 2 * faulty + 3:
            raise ValueError(f"it needs {2 * faulty + 3} or more")
        if self.select > clients - faulty:
            raise ValueError(f"{faulty} may be bad, so it cannot select {self.select}")

    def aggregate(self, updates: Tensor, images: Tensor) -> Tensor:
        neighbours = len(updates) - self._faulty(len(updates)) - 2
        nearest = _squared_distances(updates).fill_diagonal_(math.inf).sort().values
        scores = nearest[:, :neighbours].sum(1)
        best = scores.argsort(stable=True)[: self.select]  # a tie goes to the lower number
        return Mean().aggregate(updates, torch.zeros_like(images).index_put((best,), images[best]))

    def _faulty(self, clients: int) -> int:
        return max(0, (clients - 3) // 2) if self.faulty is None else self.faulty


AGGREGATORS: dict[str, type[Aggregator]] = {
    "mean": Mean,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
}


def build_aggregator(cfg: Config) -> Aggregator:
    kind = find_part("aggregator", cfg.aggregator, Aggregator, AGGREGATORS)
    check_part("aggregator_settings", kind, cfg.aggregator_settings)
    return build_part("aggregator_settings", kind, cfg.aggregator_settings)


def _columns(updates: Tensor) -> Iterator[Tensor]:
    return iter(updates.split(max(1, VALUES_AT_ONCE // len(updates)), dim=1))


def _middle_mean(updates: Tensor, cut: int) -> Tensor:
    """Each column's mean without its `cut` lowest and `cut` highest values."""
    middle = slice(cut, len(updates) - cut)
    means = [np.sort(part.numpy(), 0)[middle].mean(0, np.float64) for part in _columns(updates)]
    return torch.from_numpy(np.concatenate(means)).float()


def _squared_distances(updates: Tensor) -> Tensor:
    """In float64, since it subtracts large products. Exactly symmetric, so that ties are exact."""
    products = torch.zeros(len(updates), len(updates), dtype=torch.float64)
    for part in map(Tensor.double, _columns(updates)):
        products.addmm_(part, part.T)
    squares = products.diagonal()
    return squares[:, None] + squares - (products + products.T)
