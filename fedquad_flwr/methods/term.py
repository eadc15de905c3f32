"""What a term of the local objective is, and what it can see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from torch import Tensor

from fedquad_flwr.objectives import Quadruplets
from fedquad_flwr.tensors import Tensors


@dataclass
class Step:
    """One batch, after its forward pass."""

    pixels: Tensor  # uint8, augmented
    positions: Tensor  # among the client's images
    labels: Tensor  # each image's class; with several labels, a number for each set of them
    embeddings: Tensor
    logits: Tensor  # empty unless a term sets `needs_head`
    quadruplets: Quadruplets  # None unless a term sets `partners`
    # With several labels, a column for each, of 1, 0 or -1 (not known). Otherwise `labels` again.
    targets: Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.targets = self.labels if self.targets is None else self.targets


class Visit(Protocol):
    """One client's training in one round. Tensors are on the training device."""

    round: int  # from 1
    rounds: int
    classes: int
    received: Tensors  # the shared layers: the vectors `parameters`, `buffers` and `counters`
    shared: Tensors  # the server's state, as `Term.merge` left it
    state: Tensors  # the client's own; what is in it at the end comes back on its next visit

    @property
    def labels(self) -> Tensor:
        """Of all the client's images, as `Step.targets` has them."""

    def rng(self, purpose: str) -> np.random.Generator:
        """The random stream of this seed, purpose, round and client."""

    def hold(self, tensor: Tensor) -> Tensor:
        """A copy that the steps of a `replayable` term may read and change, for this visit."""

    def weights(self) -> Tensors:
        """A copy of the client's shared layers as they are now."""

    def untrained(self) -> Tensors:
        """The weights of a random network of this client's own, the same in every round."""

    def embeddings(self) -> Tensor:
        """The local model's embeddings of all the client's images, in evaluation mode."""

    def frozen(self, weights: Tensors) -> Callable[[Step], Tensor]:
        """A function that gives another model's embeddings of a step's images."""

    def report(self, name: str, value: Tensor) -> None:
        """Have the server average `value` over the clients, weighted by image count."""

    def report_by_class(self, name: str, values: Tensor) -> None:
        """Have the server average a row for each image over each class's images."""


@dataclass(kw_only=True)
class Term:
    """A part of the objective. It is built anew for each visit.

    Its fields are its settings, which are checked against their annotations before a run starts.
    """

    weight: float = 1.0

    needs_head: ClassVar[bool] = False
    several_labels: ClassVar[bool] = False  # whether it can take images with any number of labels
    partners: ClassVar[int] = 0  # images beside the anchor: 2 for triplets, 3 for quadruplets
    # A GPU may record a step's operations and replay them, for other clients too, without calling
    # `loss` or `correct`. They must then depend on nothing but the step, the term's settings and
    # what `begin` got from `visit.hold` or `visit.frozen`, and read no tensor's values in Python.
    replayable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.replayable = vars(cls).get("replayable", False)  # a promise is not inherited

    def begin(self, visit: Visit) -> None:
        """Before the first step."""

    def loss(self, step: Step) -> Tensor | float:
        """The loop multiplies this by `weight`."""
        return 0.0

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        """Change the shared parameters' flat gradient in place, before the optimiser sees it."""

    def end(self, visit: Visit) -> None:
        """After the last step."""

    def merge(self, shared: Tensors, reported: Tensors, share: float) -> None:
        """On the server: update `shared` from the round's averages.

        `share` is the fraction of all training images that took part. In an average by class,
        a class that nobody reported has a row of NaN.
        """
