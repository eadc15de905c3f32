"""One client's images and state during one round: what terms see as a `Visit`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.augment import augment
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.methods import Step
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors
from fedquad_flwr.training.store import ImageStore


@dataclass
class ClientVisit:
    cfg: Config
    replica: Replica
    store: ImageStore
    index: np.ndarray  # the client's images in the store
    client: int  # picks the random streams
    round: int
    received: Tensors
    shared: Tensors = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)
    reported: Tensors = field(default_factory=dict)
    by_class: Tensors = field(default_factory=dict)  # a row for each image

    def __post_init__(self) -> None:
        self.rounds = self.cfg.rounds
        self.classes = len(self.replica.network.spec.classes)
        self.host_labels = self.store.labels[self.index]
        self.labels = self.store.upload(self.host_labels)
        self._augmented = self.cfg.local.augment != "none"
        self.replica.load(self.received)

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self.cfg.seed, purpose, self.round, self.client)

    def forward(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The pixels of these images as trained on, and their embeddings."""
        network, pixels = self.replica.network, self.store.take(self.index[positions])
        if self._augmented:
            pixels = augment(pixels, self.cfg.local.augment == "flip_crop", self._augment_rng)
        elif network.spec.frozen:
            return pixels, network.embedding(self._frozen_features[self.store.upload(positions)])
        if len(pixels) == 1:  # BatchNorm needs two values, also where the image has shrunk to 1x1
            return pixels, network(pixels.expand(2, -1, -1, -1))[:1]
        return pixels, network(pixels)

    def weights(self) -> Tensors:
        return self.replica.weights()

    def embeddings(self) -> Tensor:
        return embed(self.replica.network, self.store.pixels, self.index)

    def frozen(self, weights: Tensors) -> Callable[[Step], Tensor]:
        network, named = self.replica.network, self.replica.named(weights)

        @torch.no_grad()
        def run(pixels: Tensor) -> Tensor:
            embeddings = functional_call(network.eval(), named, pixels)
            network.train()
            return embeddings

        if self._augmented:
            return lambda step: run(step.pixels)
        table = self._tabulate(run)  # each epoch would compute the same again
        return lambda step: table[step.positions]

    def report(self, name: str, value: Tensor) -> None:
        self.reported[name] = value.detach()

    def report_by_class(self, name: str, values: Tensor) -> None:
        self.by_class[name] = values.detach()

    @cached_property
    def _augment_rng(self) -> np.random.Generator:
        return self.rng("augment")

    @cached_property
    def _frozen_features(self) -> Tensor:
        return self._tabulate(self.replica.network.features)

    def _tabulate(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        size = self.cfg.local.batch_size
        parts = np.split(self.index, range(size, len(self.index), size))
        return torch.cat([function(self.store.take(part)) for part in parts])
