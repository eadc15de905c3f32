"""What the three ways to train under an epsilon have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedquad_flwr.client.optimizer import Optimizer
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.private.releases import Releases
from fedquad_flwr.federation.round import ServerState
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.recipients import ClientStates


@dataclass
class Form(ABC):
    """It moves `state` on. `replica` is the server's own model."""

    population: Population
    replica: Replica
    state: ServerState
    client_states: ClientStates

    statistic: ClassVar[str]  # what a round sums

    def __post_init__(self) -> None:
        """Refuse a method or a network that can't be trained in this way."""
        return

    def shares(self, whole_noise: float) -> dict[str, tuple[float, int]]:
        """For each statistic outside the rounds: its share of the budget, and how often it goes."""
        return {}

    def rounds(self) -> dict[str, int]:
        """How often each statistic is sent that has a round's noise."""
        return {self.statistic: self.population.cfg.rounds}

    def unit_rate(self) -> float:
        """The chance of an image or a group to be in a round that its client is in."""
        return 1.0

    def prepare(self, releases: Releases) -> None:
        """Before round 1. A resumed run may do it again, from the same sums."""
        return

    @abstractmethod
    def step(self, releases: Releases, round_: int) -> None: ...

    def model(self, releases: Releases) -> Replica:
        self.replica.load(self.state.weights)
        return self.replica

    def descend(self, parameters: Tensor, gradient: Tensor, round_: int) -> Tensor:
        """The parameters after a step of the clients' optimiser, which the server takes."""
        cfg, moved = self.population.cfg, parameters.clone()
        optimizer = Optimizer(cfg.local, moved, self.state.optimizer, torch.clone)
        optimizer.schedule((round_ - 1) / cfg.rounds)
        optimizer.step(gradient)
        self.state.optimizer |= optimizer.state
        return moved
