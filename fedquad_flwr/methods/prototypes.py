"""Terms that use class prototypes: each class's mean embedding, as the server averages it."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from fedquad_flwr.config.rules import NOT_NEGATIVE, POSITIVE
from fedquad_flwr.methods.term import PERSONAL, Step, Term, Visit
from fedquad_flwr.models.network import Network
from fedquad_flwr.objectives.losses import prototype_contrast
from fedquad_flwr.tensors import Tensors, nest, under

NEVER = -4.0  # below 2 z·p - |p|² for any z and p of length 1 or less


class SharedPrototypes(Term):
    """`prototypes` is None until a client has reported some. A row of zeros is an unknown class."""

    def begin(self, visit: Visit) -> None:
        known = visit.shared.get("prototypes")
        self.prototypes = None if known is None else visit.hold(known)

    def end(self, visit: Visit) -> None:
        visit.report_by_class("prototypes", visit.embeddings())

    def merge(self, shared: Tensors, reported: Tensors, share: float) -> None:
        new = reported["prototypes"]
        if not new.isnan().all():
            shared["prototypes"] = torch.where(new.isnan(), shared.get("prototypes", 0), new)


@dataclass
class Prototypes(SharedPrototypes):
    """FedProc: a contrast with the prototypes that gives way, over the rounds, to cross-entropy."""

    temperature: Annotated[float, POSITIVE]
    needs_head = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        super().begin(visit)
        blend = 1 - (visit.round - 1) / visit.rounds
        self.blend = visit.hold(torch.tensor([blend, 1 - blend]))

    def loss(self, step: Step) -> Tensor:
        supervised = cross_entropy(step.logits, step.labels)
        if self.prototypes is None:
            return supervised
        pull = prototype_contrast(step.embeddings, step.labels, self.prototypes, self.temperature)
        return self.blend[0] * pull + self.blend[1] * supervised


class PrototypeDistance(SharedPrototypes):
    """FedProto: the mean squared error between embeddings and their classes' prototypes."""

    replayable = True

    def loss(self, step: Step) -> Tensor | float:
        if self.prototypes is None:
            return 0.0
        own = self.prototypes[step.labels]
        return ((step.embeddings - own).square() * own.any(1, keepdim=True)).mean()


@dataclass
class BlendedContrast(SharedPrototypes):
    """FedCRL: a contrast with the prototypes. The lower it was on the client's last visit, the
    more of its own shared layers the client keeps, and the less of the global ones it takes."""

    temperature: Annotated[float, POSITIVE]
    gamma: Annotated[float, NOT_NEGATIVE]
    replayable = True

    def begin(self, visit: Visit) -> None:
        super().begin(visit)
        self.total, self.images = visit.hold(torch.zeros(2))
        if "contrast" in visit.state:
            own, keep = under(PERSONAL, visit.state), (-self.gamma * visit.state["contrast"]).exp()
            visit.load({kind: each.lerp(own[kind], keep) for kind, each in visit.received.items()})

    def loss(self, step: Step) -> Tensor | float:
        if self.prototypes is None:
            return 0.0
        loss = prototype_contrast(step.embeddings, step.labels, self.prototypes, self.temperature)
        self.total.add_(loss.detach(), alpha=len(step.labels))
        self.images += len(step.labels)
        return loss

    def end(self, visit: Visit) -> None:
        super().end(visit)
        visit.state.update(nest(PERSONAL, visit.weights()))
        if self.prototypes is not None:
            visit.state["contrast"] = self.total / self.images


@dataclass
class ClientContrast(SharedPrototypes):
    """FedPCL: a contrast with the global prototypes, plus the mean of one with each client's.

    The head isn't trained. It is set to choose the nearest of the client's own prototypes.
    """

    temperature: Annotated[float, POSITIVE]
    needs_head = True
    needs_each_client = True

    def build(self, network: Network) -> nn.Module | None:
        if not network.spec.unit_length:
            raise ValueError("it needs model.unit_length=true")
        return network.head

    def begin(self, visit: Visit) -> None:
        if "clients" in visit.shared:
            self.overall, self.clients = visit.shared["prototypes"], visit.shared["clients"]
        else:  # it has only its own to contrast with
            self.overall = _own_prototypes(visit)
            self.clients = self.overall[None]

    def loss(self, step: Step) -> Tensor:
        def contrast(prototypes: Tensor) -> Tensor:
            return prototype_contrast(step.embeddings, step.labels, prototypes, self.temperature)

        return contrast(self.overall) + torch.vmap(contrast)(self.clients).mean()

    def end(self, visit: Visit) -> None:
        super().end(visit)
        own = _own_prototypes(visit)
        self.module.weight.data.copy_(2 * own)
        self.module.bias.data.copy_(torch.where(own.any(1), -own.square().sum(1), NEVER))

    def merge(self, shared: Tensors, reported: Tensors, share: float) -> None:
        super().merge(shared, reported, share)
        if "prototypes" in shared:  # they stand in for the classes that a client lacks
            overall, each = shared["prototypes"], reported["each/prototypes"]
            shared["clients"] = torch.where(each.isnan(), overall, each)


def _own_prototypes(visit: Visit) -> Tensor:
    members = one_hot(visit.labels, visit.classes).T.float()
    return members @ visit.embeddings() / members.sum(1, keepdim=True).clamp_min(1)
