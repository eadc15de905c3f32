"""Terms that change how the server gets from the clients' average to the next model."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fedquad_flwr.config.rules import BELOW_ONE, POSITIVE
from fedquad_flwr.methods.term import ServerRound, Term, Visit


class DynamicRegulariser(Term):
    """FedDyn: a pull to the global parameters, less all that the client has drifted from them.

    The server adds the mean drift of all the clients, which it can tell from the averages alone.
    `weight` is the paper's alpha.
    """

    several_labels = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        self.anchor = visit.hold(visit.received["parameters"] - visit.state.get("drift", 0))

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        gradient.add_(parameters - self.anchor, alpha=self.weight)

    def end(self, visit: Visit) -> None:
        visit.state["drift"] = visit.weights()["parameters"] - self.anchor

    def server_step(self, average: Tensor, round_: ServerRound) -> Tensor:
        if not self.weight:  # the paper's step is then 0 / 0, and no client is pulled back
            return average
        drift = round_.kept.get("drift", 0) + round_.share * (average - round_.before)
        round_.kept["drift"] = drift
        return average + drift


@dataclass
class NormalisedAveraging(Term):
    """FedNova: each update is divided by its effective steps, and their mean multiplies the sum."""

    optimizer: str
    momentum: Annotated[float, BELOW_ONE]
    several_labels = True
    replayable = True
    weighted = False

    def __post_init__(self) -> None:
        if self.optimizer != "sgd":
            raise ValueError("it counts the steps of SGD, so it needs local.optimizer=sgd")

    def begin(self, visit: Visit) -> None:
        self.velocity, self.steps = visit.hold(torch.zeros(2))

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        """Count how far a constant gradient of 1 would have moved a parameter."""
        self.steps += self.velocity.mul_(self.momentum).add_(1)

    def end(self, visit: Visit) -> None:
        visit.send(visit.received["parameters"].lerp(visit.weights()["parameters"], 1 / self.steps))
        visit.report("effective_steps", self.steps)

    def server_step(self, average: Tensor, round_: ServerRound) -> Tensor:
        steps = round_.reported["effective_steps"].clamp_min(1)  # noise can make it less
        return round_.before + steps * (average - round_.before)


@dataclass
class Extrapolation(Term):
    """FedExP: the less the clients' updates agree, the farther the server goes along their mean."""

    epsilon: Annotated[float, POSITIVE]
    several_labels = True
    replayable = True
    weighted = False

    def end(self, visit: Visit) -> None:
        update = visit.weights()["parameters"] - visit.received["parameters"]
        visit.report("squared_update", update.square().sum())

    def server_step(self, average: Tensor, round_: ServerRound) -> Tensor:
        update = average - round_.before
        agreed = float(update.double().square().numpy().sum())  # the same bits on any threads
        length = float(round_.reported["squared_update"]) / (2 * (agreed + self.epsilon))
        return round_.before + length * update if length > 1 else average
