"""Terms that keep a client's model from drifting away from the global one."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from fedquad_flwr.config.rules import POSITIVE
from fedquad_flwr.methods.term import Step, Term, Visit
from fedquad_flwr.objectives.losses import model_contrast
from fedquad_flwr.tensors import Tensors, nest, under


class Proximal(Term):
    """FedProx: weight / 2 times the squared distance to the global parameters, by its gradient."""

    several_labels = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        self.anchor = visit.hold(visit.received["parameters"])

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        gradient.add_(parameters - self.anchor, alpha=self.weight)


class TripletProximal(Term):
    """FedTrip: FedProx's pull, and a push from the client's previous parameters.

    The push is weaker the more rounds ago those were trained, and a first visit has none.
    """

    several_labels = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        received, last = visit.received["parameters"], visit.state.get("last_round")
        self.anchor = visit.hold(received)
        self.previous = visit.hold(visit.state.get("last_parameters", received))
        self.push = visit.hold(torch.zeros(()) if last is None else 1 / (visit.round - last))

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        away = self.push * (parameters - self.previous)
        gradient.add_(parameters - self.anchor - away, alpha=self.weight)

    def end(self, visit: Visit) -> None:
        visit.state["last_parameters"] = visit.weights()["parameters"]
        visit.state["last_round"] = torch.tensor(float(visit.round))


@dataclass
class ModelContrast(Term):
    """MOON: toward the global model's embedding, away from the client's previous model's.

    On a first visit, the previous model is the client's own `untrained` network, or with `none`
    there is no contrast.
    """

    temperature: Annotated[float, POSITIVE]
    first_visit: Literal["untrained", "none"] = "untrained"
    several_labels = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        previous = under("previous", visit.state)
        if not previous and self.first_visit == "untrained":
            previous = visit.untrained()
        self.models = [visit.frozen(visit.received), visit.frozen(previous)] if previous else []

    def loss(self, step: Step) -> Tensor | float:
        if not self.models:
            return 0.0
        toward, away = (model(step) for model in self.models)
        return model_contrast(step.embeddings, toward, away, self.temperature)

    def end(self, visit: Visit) -> None:
        visit.state.update(nest("previous", visit.weights()))


class ControlVariates(Term):
    """SCAFFOLD: add the server's control variate to each gradient and take away the client's.

    A client's new variate is its mean raw gradient. Under plain SGD that is the paper's option
    II, and unlike that formula it holds for any optimiser.
    """

    several_labels = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        zeros = torch.zeros_like(visit.received["parameters"])
        self.total, self.steps = visit.hold(zeros), visit.hold(zeros[0])
        self.own = visit.state.get("control", zeros)
        self.correction = visit.hold(visit.shared.get("control", zeros) - self.own)

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        self.total += gradient
        self.steps += 1
        gradient.add_(self.correction, alpha=self.weight)

    def end(self, visit: Visit) -> None:
        visit.state["control"] = self.total / self.steps
        visit.report("control", visit.state["control"] - self.own)

    def merge(self, shared: Tensors, reported: Tensors, share: float) -> None:
        shared["control"] = shared.get("control", 0) + share * reported["control"]
