"""One client's images and state during one round: what terms see as a `Visit`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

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
        self._last_positions = np.empty(0)
        self.replica.load(self.received)

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self.cfg.seed, purpose, self.round, self.client)

    def forward(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The pixels of these images as trained on, and their embeddings."""
        network = self.replica.network
        if network.spec.frozen and not self._augmented:
            features = self._frozen_features[self.store.upload(positions)]
            return self.store.take(self.index[positions]), network.embedding(features)
        # A client that fits in one batch trains on the same input in every epoch.
        if self._augmented or not np.array_equal(positions, self._last_positions):
            self._last_positions, self._input = positions, self._prepare(positions)
        pixels, prepared = self._input
        embeddings = network.embedding(network.features(prepared))
        return pixels, embeddings[:1] if len(pixels) == 1 else embeddings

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
        network = self.replica.network
        return self._tabulate(lambda pixels: network.features(network.prepare(pixels)))

    def _prepare(self, positions: np.ndarray) -> tuple[Tensor, Any]:
        pixels = self.store.take(self.index[positions])
        if self._augmented:
            pixels = augment(pixels, self.cfg.local.augment == "flip_crop", self._augment_rng)
        # BatchNorm needs two values, also where a lone image has shrunk to 1x1.
        batch = pixels.expand(2, -1, -1, -1) if len(pixels) == 1 else pixels
        return pixels, self.replica.network.prepare(batch)

    def _tabulate(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        batches = self.store.batches(self.index, self.cfg.local.batch_size)
        return torch.cat([function(pixels) for pixels in batches])
