"""Terms that learn from two augmented views of each image, and read no label."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedquad_flwr.config.rules import POSITIVE, between
from fedquad_flwr.methods.term import Step, Term, View, Visit
from fedquad_flwr.models.network import Network
from fedquad_flwr.objectives.views import moco_loss, simclr_loss

HIDDEN, PROJECTED = 256, 128  # the widths of the projector's two layers


@dataclass
class SimCLR(Term):
    """A contrast between the projections of the batch and of a second view of it."""

    temperature: Annotated[float, POSITIVE]
    views: ClassVar = {"second": View()}
    needs_labels = False
    replayable = True

    def build(self, network: Network) -> nn.Module:
        return _projector(network)

    def loss(self, step: Step) -> Tensor:
        first, second = map(self.module, (step.embeddings, step.views["second"].embeddings))
        return simclr_loss(first, second, self.temperature)


@dataclass
class MoCo(Term):
    """A contrast with the keys that a moving average of the model gives for a second view.

    Each visit starts that key encoder from the global model, and the queue of keys empty.
    """

    temperature: Annotated[float, POSITIVE]
    momentum: Annotated[float, between(0, 1)]
    queue: Annotated[int, between(0, 65_536)]
    views: ClassVar = {"key": View(embedded=False)}
    needs_labels = False
    replayable = True

    def build(self, network: Network) -> nn.Module:
        return _projector(network)

    def begin(self, visit: Visit) -> None:
        self.encoder = visit.replica_of(visit.received)
        self.projector = self.encoder.network.terms[self.module_name]
        self.earlier = visit.hold(self.encoder.parameters.new_zeros(self.queue, PROJECTED))
        self.norms = [
            each
            for each in self.encoder.network.modules()
            if isinstance(each, nn.BatchNorm2d) and any(p.requires_grad for p in each.parameters())
        ]

    def loss(self, step: Step) -> Tensor:
        pixels = step.views["key"].pixels
        for norm in self.norms:  # keys are normalised by their batch, as the queries are
            norm.train(len(pixels) > 1)
        with torch.no_grad():
            self.keys = normalize(self.projector(self.encoder.network(pixels)))
        return moco_loss(self.module(step.embeddings), self.keys, self.earlier, self.temperature)

    def after_step(self, parameters: Tensor) -> None:
        self.encoder.flat["parameters"].lerp_(parameters, 1 - self.momentum)
        self.earlier.copy_(torch.cat([self.keys, self.earlier])[: self.queue])


class _OverBatch(nn.Module):
    """BatchNorm with nothing to remember, since a projector only trains. One row becomes zeros."""

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - rows.mean(0)) * (rows.var(0, correction=0) + 1e-8).rsqrt()


def _projector(network: Network) -> nn.Module:
    width = network.embedding.out_features
    return nn.Sequential(
        nn.Linear(width, HIDDEN, bias=False), _OverBatch(), nn.ReLU(), nn.Linear(HIDDEN, PROJECTED)
    )
