"""Terms that need nothing but the batch."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedquad_flwr.methods.term import Step, Term
from fedquad_flwr.objectives import losses


class CrossEntropy(Term):
    needs_head = True
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return cross_entropy(step.logits, step.labels)


@dataclass
class FedQuad(Term):
    m1: float
    m2: float
    distance: str
    partners = 3
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.fedquad_loss(step.quadruplets, self.m1, self.m2, self.distance == "squared")


class Quadruplet(FedQuad):
    replayable = True

    def loss(self, step: Step) -> Tensor:
        squared = self.distance == "squared"
        return losses.quadruplet_loss(step.quadruplets, self.m1, self.m2, squared)


@dataclass
class Triplet(Term):
    margin: float
    distance: str
    partners = 2
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.triplet_loss(step.quadruplets, self.margin, self.distance == "squared")


@dataclass
class SupCon(Term):
    temperature: float
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.supcon_loss(step.embeddings, step.labels, self.temperature)


@dataclass
class Relaxation(Term):
    temperature: float
    threshold: float
    replayable = True

    def loss(self, step: Step) -> Tensor:
        return losses.relaxation_penalty(
            step.embeddings, step.labels, self.temperature, self.threshold
        )
