"""Terms that keep a client's mix of classes from biasing the classifier."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from fedquad_flwr.config.rules import NOT_NEGATIVE, POSITIVE, between
from fedquad_flwr.methods.term import Step, Term, Visit
from fedquad_flwr.objectives.losses import FAR_BELOW

ABSENT = 1e-8  # FedLC's count of a class that the client lacks


def class_counts(visit: Visit) -> Tensor:
    return visit.labels.bincount(minlength=visit.classes).float()


@dataclass
class CalibratedLogits(Term):
    """FedLC: cross-entropy on logits less `tau` times the client's class counts to the -1/4."""

    tau: Annotated[float, NOT_NEGATIVE]
    needs_head = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        self.margins = visit.hold(self.tau * class_counts(visit).clamp_min(ABSENT) ** -0.25)

    def loss(self, step: Step) -> Tensor:
        return cross_entropy(step.logits - self.margins, step.labels)


@dataclass
class RestrictedSoftmax(Term):
    """FedRS: cross-entropy, with the logits of classes that the client lacks times `alpha`."""

    alpha: Annotated[float, between(0, 1)]
    needs_head = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        self.scales = visit.hold(torch.where(class_counts(visit) > 0, 1.0, self.alpha))

    def loss(self, step: Step) -> Tensor:
        return cross_entropy(step.logits * self.scales, step.labels)


@dataclass
class NotTrueDistillation(Term):
    """FedNTD: keep the global model's view of how likely the wrong classes are."""

    temperature: Annotated[float, POSITIVE]
    needs_head = True
    replayable = True

    def begin(self, visit: Visit) -> None:
        self.teacher = visit.frozen(visit.received, logits=True)

    def loss(self, step: Step) -> Tensor:
        own, taught = (
            (logits / self.temperature).scatter(1, step.labels[:, None], FAR_BELOW).log_softmax(1)
            for logits in (step.logits, self.teacher(step))
        )
        return self.temperature**2 * kl_div(own, taught, reduction="batchmean", log_target=True)
