"""One client's images and state during one round: what terms see as a `Visit`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from fedquad_flwr.client.plan import PlannedBatch
from fedquad_flwr.client.randomness import passes_that_draw
from fedquad_flwr.client.recorder import Action, Recorder
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.augment import augment
from fedquad_flwr.data.distort import DISTORTIONS, distort
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.methods import Pass, Step, View
from fedquad_flwr.methods.build import with_modules
from fedquad_flwr.models.network import drawn_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors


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
    recorder: Recorder | None = None
    span: int = 1  # rounds of the learning rate's schedule that it covers; all, for a client alone
    given_labels: np.ndarray | None = None  # in place of those that the store has for `index`
    guessed: int = 0  # how many of them, the last ones, a term has guessed

    def __post_init__(self) -> None:
        self.rounds = self.cfg.rounds
        self.classes = len(self.replica.network.spec.classes)
        self._augmented = self.cfg.local.augment != "none"
        self._input: tuple[Tensor, Any] | None = None
        self._features: Tensor | None = None
        self.sent: Tensors = {}  # in place of the trained weights
        self._spares = 0  # of the replica's, those in use
        self.drawing = passes_that_draw(self.replica.network)
        untrained = self.replica.untrained_local
        self._local = {kind: self.state.get(kind, untrained[kind]) for kind in untrained}
        self.replica.load(self.received | self._local)
        if self.store.resident is None:  # a recording cannot fetch images from the host
            self.recorder = None
        elif self.recorder:
            self.recorder.begin(self.store.resident)
        self.label_matrix = self.hold(self.labels) if self.store.labels.ndim > 1 else None
        network = self.replica.network
        if network.spec.frozen and not self._augmented:
            network.train()  # which leaves a frozen backbone in evaluation mode
            self._features = self._tabulate(network.features_of)

    @property
    def label_array(self) -> np.ndarray:
        return self.store.labels[self.index] if self.given_labels is None else self.given_labels

    @cached_property
    def labels(self) -> Tensor:
        return self.store.upload(torch.from_numpy(self.label_array))

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self.cfg.seed, purpose, self.round, self.client)

    def hold(self, tensor: Tensor) -> Tensor:
        if self.recorder:
            return self.recorder.hold(tensor)
        return tensor.detach().to(self.replica.device, copy=True)

    def replaying(self, step: Action) -> Action:
        """`step`, from a recording where there can be one."""
        if not self.recorder:
            return step
        return self.recorder.replaying(
            step, repr((self.cfg.method, self.cfg.local, self.cfg.model))
        )

    def forward(self, batch: PlannedBatch, number: int) -> tuple[Tensor, Tensor]:
        """The pixels of one of the batch's passes as trained on, and their embeddings."""
        network = self.replica.network
        if self._features is not None:
            features = self._features[self.store.upload(batch.positions[number])]
            return self.store.take(batch.images[number]), network.embed(features)
        if network.spec.tuned_blocks and not self._augmented and not self.recorder:
            pixels = self.store.take(batch.images[number])
            return pixels, network(pixels)  # whose frozen trunk is in the cache
        # A client that fits in one batch trains on the same input in every epoch.
        whole = number == 0 and len(batch.labels) == len(self.index)
        if whole and not self._augmented and not self.recorder:
            pixels, prepared = self._input = self._input or self._prepare(batch, number)
        else:
            pixels, prepared = self._prepare(batch, number)
        return pixels, self._embed(prepared, len(pixels))

    def view(self, images: Tensor, view: View, draws: Tensor) -> Pass:
        """These images of the store, augmented by `draws`."""
        pixels = self._augment(self.store.take(images), view.augment, draws)
        head, nothing = self.replica.network.head, torch.empty(0)
        if not view.embedded:
            return Pass(pixels, nothing, nothing)
        embeddings = self._embed(self._prepared(pixels), len(pixels))
        return Pass(pixels, embeddings, nothing if head is None else head(embeddings))

    def weights(self) -> Tensors:
        return self.replica.weights(self.replica.device)

    def load(self, weights: Tensors) -> None:
        self.replica.load(self.replica.all_weights() | weights)

    def send(self, parameters: Tensor) -> None:
        self.sent["parameters"] = parameters.detach().clone()

    def untrained(self) -> Tensors:
        rng = generator(self.cfg.seed, "own weights", client=self.client)
        network = drawn_network(self.replica.network.spec, rng, pretrained=False)
        own = Replica(with_modules(network, self.cfg.method, self.cfg.seed))
        return {kind: self.store.upload(vector) for kind, vector in own.weights().items()}

    def embeddings(self) -> Tensor:
        return embed(self.replica.network, self.store.pixels, self.index)

    def frozen(self, weights: Tensors, logits: bool = False) -> Callable[[Step], Tensor]:
        weights = weights | self._local  # the other model has this client's, as they were at first
        if self._augmented:
            weights = {kind: self.hold(weights[kind]) for kind in self.replica.flat}
        network, named = self.replica.network, self.replica.named(weights)
        if self._augmented:  # such images never come again, so they are kept out of the cache
            network = copy.copy(network)
            network.cache = None

        head: Any = network.head
        of_head = {k.removeprefix("head."): t for k, t in named.items() if k.startswith("head.")}

        @torch.no_grad()
        def run(pixels: Tensor) -> Tensor:
            embeddings = functional_call(network.eval(), named, pixels)
            network.train()
            return functional_call(head, of_head, embeddings) if logits else embeddings

        if self._augmented:
            return lambda step: run(step.pixels)
        table = self._tabulate(run)  # each epoch would compute the same again
        return lambda step: table[step.positions]

    def replica_of(self, weights: Tensors) -> Replica:
        own = self.replica
        if self._spares == len(own.spares):  # kept, since a recording needs the same addresses
            network = copy.deepcopy(own.network)
            network.cache = None
            own.spares.append(Replica(network, own.device.type, network.bf16))
        spare, self._spares = own.spares[self._spares], self._spares + 1
        spare.load(self._local | weights)
        spare.network.eval()
        return spare

    def report(self, name: str, value: Tensor) -> None:
        self.reported[name] = value.detach().clone()

    def report_by_class(self, name: str, values: Tensor) -> None:
        self.by_class[name] = values.detach()

    def _prepare(self, batch: PlannedBatch, number: int) -> tuple[Tensor, Any]:
        distorted = self.cfg.local.augment in DISTORTIONS
        draws = batch.draws[number] if distorted else batch.moves[:, number]
        pixels = self._augment(self.store.take(batch.images[number]), None, draws)
        return pixels, self._prepared(pixels)

    def _augment(self, pixels: Tensor, name: str | None, draws: Tensor) -> Tensor:
        """Without a name, as `local.augment` says."""
        name = name or self.cfg.local.augment
        if name in DISTORTIONS:
            return distort(pixels, self.store.upload(draws), DISTORTIONS[name])
        return pixels if name == "none" else augment(pixels, self.store.upload(draws[:2]))

    def _prepared(self, pixels: Tensor) -> Any:
        # BatchNorm needs two values, also where a lone image has shrunk to 1x1.
        images = pixels.expand(2, -1, -1, -1) if len(pixels) == 1 else pixels
        return self.replica.network.prepare(images)

    def _embed(self, prepared: Any, count: int) -> Tensor:
        network = self.replica.network
        embeddings = network.embed(network.features(prepared))
        return embeddings[:1] if count == 1 else embeddings

    def _tabulate(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of each of the client's images, computed once for all the epochs."""
        batches = self.store.batches(self.index, self.cfg.local.batch_size)
        return self.hold(torch.cat([function(pixels) for pixels in batches]))
