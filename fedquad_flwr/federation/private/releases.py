"""The one way to a sum under an epsilon: ask once, add the noise, store it, and then use it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.errors import CannotResume
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.private.budget import Budget
from fedquad_flwr.federation.sampling import attending
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.privacy import gaussian
from fedquad_flwr.privacy.accounting import epsilon_of, total
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.private import PRIVATE
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.tensors import Tensors, size_in_bytes

KEPT = "released"  # the prefix of the sums in a checkpoint


class Released(NamedTuple):
    mean: Tensor  # the noisy sum, over the units that were expected in it
    deviation: float  # of the noise in each of its values
    share: float  # of all units, those that were expected


def hides_selection(population: Population) -> bool:
    """Whether nobody learns which clients were drawn. A server sees which real sites answer."""
    return population.cfg.privacy.unit == "client" and not population.are_sites


def known_units(population: Population) -> int:
    """Their number counts as public. For groups, this is only a bound."""
    by_client = population.cfg.privacy.unit == "client"
    return len(population.with_images()) if by_client else int(population.sizes.sum())


@dataclass
class Releases:
    """`notes` and `kept` are in the checkpoint, which `save` writes."""

    population: Population
    budget: Budget
    notes: dict[str, Any]
    kept: Tensors
    save: Callable[[], None]

    def __post_init__(self) -> None:
        self._sent: dict[str, int] = self.notes.setdefault("sent", {})  # how often, by statistic
        self._about: dict[str, Any] = self.notes.setdefault("about", {})
        self._bytes: dict[str, int] = self.notes.setdefault("bytes", {"down": 0, "up": 0})

    def units(self) -> float:
        bound = known_units(self.population)
        if "count" not in self.budget.planned:
            return bound
        return min(max(float(self.ask("count", 1).mean) * bound, 1), bound)

    def spent(self) -> float:
        """The epsilon of the sums so far."""
        used = ((how, self._sent.get(name, 0)) for name, (how, _) in self.budget.planned.items())
        return epsilon_of(+total(used), self.budget.delta)

    def ask(
        self,
        statistic: str,
        length: int,
        common: Tensors | None = None,
        number: int = 1,
        round_: int = 0,
        **how: Any,
    ) -> Released:
        """The statistic's sum with this `number`. A resumed run finds it in the checkpoint.

        In a `round_`, clients are drawn. Otherwise all are asked. `how` is for `_exchange`.
        """
        name = f"{statistic} {number}"
        if name not in self._about:
            if not self._sent.get(statistic, 0) < number <= self.budget.planned[statistic][1]:
                raise CannotResume(f"the budget has no room for the sum {name}")
            mean, about = self._exchange(statistic, length, common or {}, number, round_, **how)
            if round_:  # the round before it is in the model by now
                self._about.pop(f"{statistic} {number - 1}", None)
                self.kept.pop(f"{KEPT}/{statistic} {number - 1}", None)
            self.kept[f"{KEPT}/{name}"], self._about[name] = mean, about
            self._sent[statistic] = number
            self.save()
        about = self._about[name]
        return Released(self.kept[f"{KEPT}/{name}"], about["deviation"], about["share"])

    def line(self, statistic: str, number: int) -> dict[str, Any]:
        """A round's entries in metrics.jsonl."""
        return dict(self._about[f"{statistic} {number}"]["line"])

    def _exchange(
        self,
        statistic: str,
        length: int,
        common: Tensors,
        number: int,
        round_: int,
        details: dict[str, Any] | None = None,
        spec: ModelSpec | None = None,
        states: ClientStates | None = None,
        group_size: int = sys.maxsize,
    ) -> tuple[Tensor, dict[str, Any]]:
        population, (noise, rate) = self.population, self.budget.planned[statistic][0]
        units = known_units(population) if statistic == "count" else self.units()
        (asked, dropped), secret = self._draw(round_), bool(round_) and hides_selection(population)
        said = {"statistic": statistic, "number": number, "length": length, "noise": noise}
        said |= {"rate": rate, "plan": [[*how, n] for how, n in self.budget.planned.values()]}
        exchange = Exchange(
            PRIVATE, population, population.images(asked), common, said | (details or {}),
            round=round_, spec=spec, states={} if states is None else states, group_size=group_size,
        ).run()  # fmt: skip
        present = [client for client in asked if client not in exchange.missing]
        summed = exchange.sums.get(statistic, torch.zeros(length, dtype=torch.int64)).numpy()
        if population.are_sites:  # simulated ones get as much noise as real ones add
            noise = gaussian.share_of_noise(noise, len(present)) * max(len(present), 1) ** 0.5
        if population.link.simulated:
            summed = gaussian.with_noise(summed, noise)
        share, clients = self._expected(present, secret)
        share *= 1 if population.cfg.privacy.unit == "client" else rate
        sent = {"down": clients * size_in_bytes(exchange.common), "up": clients * 8 * length}
        if not round_ or statistic == "lengths":  # a round has a line of its own
            self._bytes |= {way: self._bytes[way] + count for way, count in sent.items()}
        line = {"clients": present, "dropped": dropped, "missing": exchange.missing}
        line = {"clients": [], "dropped": [], "missing": {}} if secret else line
        scale = 1 / (units * share) if share else 0.0
        about = {"deviation": noise * scale, "share": share, "line": line | {"bytes": sent}}
        return torch.from_numpy(gaussian.off_grid(summed)) * scale, about

    def _draw(self, round_: int) -> tuple[list[int], list[int]]:
        """The clients to ask, and those that are known to have dropped out."""
        population, everyone = self.population, self.population.with_images()
        if not round_:
            return everyone, []
        if not hides_selection(population):
            return attending(population.cfg, population.sizes, round_)
        return np.array(everyone)[gaussian.poisson_sample(len(everyone), self._chance)].tolist(), []

    def _expected(self, present: list[int], secret: bool) -> tuple[float, int]:
        """The share of the units that these clients hold, and their number.

        Of a secret draw, only what was expected may be used.
        """
        population, units = self.population, known_units(self.population)
        if secret:
            return self._chance, round(self._chance * units)
        by_client = population.cfg.privacy.unit == "client"
        held = len(present) if by_client else int(population.sizes[present].sum())
        return held / units, len(present)

    @property
    def _chance(self) -> float:
        return self.population.cfg.participation * (1 - self.population.cfg.faults.dropout)
