"""Pixels to embeddings to logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedquad_flwr.models import tuning
from fedquad_flwr.models.backbones import build_backbone
from fedquad_flwr.models.cnn import PaperCNN
from fedquad_flwr.models.global_generator import seeded
from fedquad_flwr.models.groups import changing_tensors, layers
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors


class Network(nn.Module):
    """Takes uint8 pixels of shape (N, height, width, channels) and normalises them itself."""

    mean: Tensor
    scale: Tensor

    def __init__(self, spec: ModelSpec, pretrained: bool = True) -> None:
        super().__init__()
        self.spec = spec
        self.bf16 = False  # the backbone's arithmetic; weights and embeddings stay in fp32
        # A run's store of what `frozen_part` gives, as `evaluation.feature_cache` keeps it.
        self.cache: Callable[[Network, Tensor, bool], Tensor] | None = None
        self.register_buffer("mean", torch.tensor(spec.mean), persistent=False)
        self.register_buffer("scale", 1 / torch.tensor(spec.std), persistent=False)
        self.backbone, features = build_backbone(spec, pretrained)
        if spec.solved_embedding and spec.backbone == "cnn":
            features = PaperCNN.quadrant_features
        self.embedding = nn.Linear(features, spec.embedding)
        if spec.tuned_blocks:
            tuning.freeze_trunk(self.backbone, spec)
        self.head = nn.Linear(spec.embedding, len(spec.classes)) if spec.head else None
        if spec.unit_length:
            _keep_distances(self.embedding, self.head)
        if spec.identity_embedding:
            nn.init.eye_(self.embedding.weight)
            nn.init.zeros_(self.embedding.bias)
        self.terms = nn.ModuleDict()  # by the term's name. Only training uses them
        self.freeze()

    def freeze(self) -> None:
        for module in self.frozen_modules():
            module.requires_grad_(False).eval()

    def frozen_modules(self) -> list[nn.Module]:
        whole = [self.backbone] * self.spec.frozen + [self.embedding] * self.spec.identity_embedding
        return whole + layers(self, self.spec.frozen_layers)

    def changing_tensors(self) -> tuple[Tensors, Tensors]:
        """The shared tensors and the local ones."""
        return changing_tensors(self, layers(self, self.spec.local_layers), self.frozen_modules())

    def predicting_tensors(self) -> Tensors:
        """The `state_dict` without the terms' modules."""
        return {name: t for name, t in self.state_dict().items() if not name.startswith("terms.")}

    def place(self, device: str) -> "Network":
        """Convolutions are faster with the channels last, but a user's `.view` would fail."""
        if self.spec.own_backbone:
            return self.to(device)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> "Network":
        super().train(mode)
        for module in self.frozen_modules():
            module.eval()
        return self

    def normalised(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) * self.scale).permute(0, 3, 1, 2)

    def prepare(self, pixels: Tensor) -> Any:
        """The backbone's input. It doesn't depend on the weights, so it may serve many steps."""
        images = self.normalised(pixels)
        whole_cnn = self.spec.backbone == "cnn" and not self.spec.frozen_layers
        backbone: Any = self.backbone
        return backbone.prepare(images, self.bf16) if whole_cnn else images

    def features(self, prepared: Any, wide: bool = False) -> Tensor:
        """The backbone's output. `wide` asks the paper's network for its quadrants."""
        backbone = self.backbone
        run: Any = backbone.quadrants if wide and self.spec.backbone == "cnn" else backbone
        if self.spec.own_backbone:  # channels first, and a copy, which it may change in place
            prepared = prepared.clone(memory_format=torch.contiguous_format)
        return self._in_precision(run, prepared)

    def frozen_part(self, pixels: Tensor, wide: bool = False) -> Tensor:
        """A frozen backbone's features, or the tokens that enter its tuned blocks."""
        if not self.spec.tuned_blocks:
            return self.features(self.prepare(pixels), wide)
        trunk = partial(tuning.trunk, self.backbone, self.spec.tuned_blocks)
        return self._in_precision(trunk, self.prepare(pixels))

    def frozen_part_weights(self) -> list[Tensor]:
        count = self.spec.tuned_blocks
        tuned = tuning.tuned_layers(self.backbone, count) if count else ()
        named = self.backbone.state_dict().items()
        return [tensor for name, tensor in named if not name.startswith(tuned)]

    def features_of(self, pixels: Tensor, wide: bool = False) -> Tensor:
        """`features` from pixels, by way of the cache if there is one."""
        if self.cache is None or not self.spec.has_frozen_part:
            return self.features(self.prepare(pixels), wide)
        rows = self.cache(self, pixels, wide)
        if not self.spec.tuned_blocks:
            return rows
        return self._in_precision(partial(tuning.top, self.backbone, self.spec.tuned_blocks), rows)

    def embed(self, features: Tensor) -> Tensor:
        if self.spec.unit_length:
            return normalize(self.embedding(normalize(features)))
        return self.embedding(features)

    def read_out(self, pixels: Tensor, readout: str) -> Tensor:
        """What a solved classifier reads. `mirrored` averages it with the mirror image's."""
        if readout == "head":
            return self(pixels)
        views = [pixels, pixels.flip(2)] if readout == "mirrored" else [pixels]
        features = torch.stack([self.features_of(view, True) for view in views]).mean(0)
        return normalize(features) if self.spec.unit_length else features

    def forward(self, pixels: Tensor) -> Tensor:
        """The embeddings. They are normalised only if the spec says `unit_length`."""
        if self.spec.solved_embedding:
            return self.embedding(self.read_out(pixels, self.spec.readout))
        return self.embed(self.features_of(pixels))

    def _in_precision(self, run: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        with torch.autocast(self.mean.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            return run(inputs).float()


def _keep_distances(layer: nn.Linear, head: nn.Linear | None) -> None:
    """Start from the features' own geometry: as they are, or along random orthogonal axes.

    The head starts at zero, since a random one would pull the embedding in random directions.
    """
    square = layer.in_features == layer.out_features
    nn.init.eye_(layer.weight) if square else nn.init.orthogonal_(layer.weight)
    for parameter in (layer.bias, *(head.parameters() if head else ())):
        nn.init.zeros_(parameter)


def initial_network(spec: ModelSpec, seed: int) -> Network:
    """The untrained network of a seed."""
    return drawn_network(spec, generator(seed, "weights"), pretrained=True)


def drawn_network(spec: ModelSpec, rng: np.random.Generator, pretrained: bool) -> Network:
    """A new network whose random weights follow from `rng` alone."""
    with seeded(rng):
        return Network(spec, pretrained)
