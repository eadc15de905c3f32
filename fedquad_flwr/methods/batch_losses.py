"""Terms that need nothing but the batch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from torch import Tensor

from fedquad_flwr.config.rules import NOT_NEGATIVE, POSITIVE, between
from fedquad_flwr.methods.term import Step, Term
from fedquad_flwr.objectives import losses
from fedquad_flwr.objectives.targets import target_of

Margin = Annotated[float, NOT_NEGATIVE]
Distance = Literal["euclidean", "squared"]


class CrossEntropy(Term):
    per_image = True
    needs_head = True
    several_labels = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return target_of(step.targets).loss(step.logits, step.targets)


@dataclass
class FedQuad(Term):
    m1: Margin
    m2: Margin
    distance: Distance
    partners = 3
    per_image = True
    several_labels = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.fedquad_loss(step.quadruplets, self.m1, self.m2, self.distance == "squared")


class Quadruplet(FedQuad):
    per_image = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        squared = self.distance == "squared"
        return losses.quadruplet_loss(step.quadruplets, self.m1, self.m2, squared)


@dataclass
class Triplet(Term):
    margin: Margin
    distance: Distance
    partners = 2
    per_image = True
    several_labels = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.triplet_loss(step.quadruplets, self.margin, self.distance == "squared")


@dataclass
class SupCon(Term):
    temperature: Annotated[float, POSITIVE]
    several_labels = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.supcon_loss(step.embeddings, step.labels, self.temperature)


@dataclass
class Relaxation(Term):
    temperature: Annotated[float, POSITIVE]
    threshold: Annotated[float, between(-1, 1)]
    several_labels = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.relaxation_penalty(
            step.embeddings, step.labels, self.temperature, self.threshold
        )
