"""FedProc: class prototypes that the server averages."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedquad_flwr.config.rules import POSITIVE
from fedquad_flwr.methods.term import Step, Term, Visit
from fedquad_flwr.objectives.losses import prototype_contrast
from fedquad_flwr.tensors import Tensors


@dataclass
class Prototypes(Term):
    """A contrast against the prototypes that gives way, over the rounds, to cross-entropy."""

    temperature: Annotated[float, POSITIVE]
    needs_head = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        known, blend = visit.shared.get("prototypes"), 1 - (visit.round - 1) / visit.rounds
        self.prototypes = None if known is None else visit.hold(known)
        self.blend = visit.hold(torch.tensor([blend, 1 - blend]))

    def loss(self, step: Step) -> Tensor:
        supervised = cross_entropy(step.logits, step.labels)
        if self.prototypes is None:
            return supervised
        pull = prototype_contrast(step.embeddings, step.labels, self.prototypes, self.temperature)
        return self.blend[0] * pull + self.blend[1] * supervised

    def end(self, visit: Visit) -> None:
        visit.report_by_class("prototypes", visit.embeddings())

    def merge(self, shared: Tensors, reported: Tensors, share: float) -> None:
        new = reported["prototypes"]
        if not new.isnan().all():
            shared["prototypes"] = torch.where(new.isnan(), shared.get("prototypes", 0), new)
