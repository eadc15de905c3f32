"""What a term of the local objective is, and what it can see."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.objectives import Quadruplets
from fedquad_flwr.tensors import Tensors

PERSONAL = "personal"  # weights under this prefix in a client's state are its personal model's
FitHead = Callable[[Tensor, Tensor], Tensors]


class View(NamedTuple):
    """Asks for the batch's images once more, under an augmentation that is drawn afresh."""

    augment: Literal["none", "flip", "flip_crop", "strong", "simclr"] | None = None  # local.augment
    embedded: bool = True  # if not, they make no pass through the network


class Pass(NamedTuple):
    """What a `View` gives, with a row for each image of the batch."""

    pixels: Tensor
    embeddings: Tensor  # empty unless the view is `embedded`
    logits: Tensor  # also empty without a head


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
    views: dict[str, Pass] = field(default_factory=dict)  # by the names in `Term.views`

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

    def load(self, weights: Tensors) -> None:
        """Replace the client's shared layers, as in `begin` to train on from other weights."""

    def send(self, parameters: Tensor) -> None:
        """Have the server get these in place of the trained parameters."""

    def frozen(self, weights: Tensors, logits: bool = False) -> Callable[[Step], Tensor]:
        """A function that gives another model's embeddings, or logits, of a step's images."""

    def replica_of(self, weights: Tensors) -> Replica:
        """Another model for this visit, such as a teacher. It is in evaluation mode.

        Steps may run its `network`, and change its flat `parameters` in place.
        """

    def report(self, name: str, value: Tensor) -> None:
        """Have the server average `value` over the clients, weighted by image count."""

    def report_by_class(self, name: str, values: Tensor) -> None:
        """Have the server average a row for each image over each class's images."""


class ServerRound(NamedTuple):
    """What the server knows of a round whose updates it has combined."""

    before: Tensor  # the parameters that the clients got
    reported: Tensors  # as `Term.merge` gets them
    share: float  # of all training images, those that took part
    kept: Tensors  # the term's own, from round to round. No client gets it


@dataclass(kw_only=True)
class Term:
    """A part of the objective. It is built anew for each visit.

    Its fields are its settings, which are checked against their annotations before a run starts.
    """

    weight: float = 1.0

    module: ClassVar[Any] = None  # from `begin` on: what `build` made, as this client trains it
    module_name: ClassVar[str] = ""  # and its key in `network.terms`
    needs_head: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = True  # if no term does, all images train, and each label is -1
    several_labels: ClassVar[bool] = False  # whether it can take images with any number of labels
    weighted: ClassVar[bool] = True  # if not, a `weight` in its settings is refused
    # Whether `merge` also gets each client's means by class, stacked as `each/NAME`. Real sites
    # send only into sums, so they refuse such a term.
    needs_each_client: ClassVar[bool] = False
    draws_numbers: ClassVar[bool] = False  # from PyTorch's generator; a user's term always may
    # Whether `loss` is all that it has, and makes sense for one image by itself. Differential
    # privacy by image or group needs that. A term with `partners` then gets class centres.
    per_image: ClassVar[bool] = False
    partners: ClassVar[int] = 0  # images beside the anchor: 2 for triplets, 3 for quadruplets
    views: ClassVar[dict[str, View]] = {}  # terms that give the same name share the view
    # A GPU may record a step's operations and replay them, for other clients too, without calling
    # `loss`, `gradient`, `correct` or `after_step`. They must then depend on nothing but the step,
    # the term's settings and module, and what `begin` got from `visit.hold`, `visit.frozen` or
    # `visit.replica_of`, and read no tensor's values in Python.
    replayable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.replayable = vars(cls).get("replayable", False)  # a promise is not inherited
        cls.per_image = vars(cls).get("per_image", False)

    def build(self, network: Network) -> nn.Module | None:
        """A module of the term's own, such as a projector, for the untrained `network`.

        It is trained and averaged with the network, as its layer `terms.NAME`, and left out of the
        model file. This may also set the network's first weights.
        """
        return None

    def can_guess(self, shared: Tensors, rounds: int) -> bool:
        """Until it can, `guess` isn't called, and clients without a label sit the rounds out."""
        return True

    def guess(
        self, logits_under: Callable[[Tensors], Tensor], labels: Tensor, shared: Tensors
    ) -> Tensor:
        """Before a visit: a class for each of the client's unlabelled images, or -1 to skip it.

        All terms then take these for labels. `logits_under(weights)` gives a model's logits for
        those images, and `labels` are those of the client's others. Both are on the CPU.
        """
        raise NotImplementedError

    def begin(self, visit: Visit) -> None:
        """Before the first step."""

    def loss(self, step: Step) -> Tensor | float:
        """The loop multiplies this by `weight`."""
        return 0.0

    def gradient(self, gradient: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> Tensor:
        """A gradient rule: what to use in place of the flat gradient of all that is trained.

        `gradient_at(offset)` is the batch's gradient at the parameters plus `offset`. It makes a
        pass of its own, and leaves the model as it was.
        """
        return gradient

    def correct(self, gradient: Tensor, parameters: Tensor) -> None:
        """Change the shared parameters' flat gradient in place, before the optimiser sees it."""

    def after_step(self, parameters: Tensor) -> None:
        """After each step of the optimiser, with the shared parameters as one flat vector."""

    def end(self, visit: Visit) -> None:
        """After the last step."""

    def merge(self, shared: Tensors, reported: Tensors, share: float) -> None:
        """On the server: update `shared` from the round's averages.

        `share` is the fraction of all training images that took part. In an average by class,
        a class that nobody reported has a row of NaN.
        """

    def server_step(self, average: Tensor, round_: ServerRound) -> Tensor:
        """On the server: the parameters that its optimiser gets in place of the `average`."""
        return average

    def follow(self, shared: Tensors, weights: Tensors) -> None:
        """On the server: update `shared` from the new global model, as for a teacher."""

    def describe(self, embeddings: Tensor) -> Tensors:
        """On clients, after the last round: a row for each of these images, for `finish`."""
        return {}

    def finish(self, means: Tensors, rng: np.random.Generator, fit: FitHead) -> Tensors:
        """On the server: tensors of the final network to replace, by name, such as `head.weight`.

        `means` has each of `describe`'s names, averaged by class. `fit(embeddings, labels)` gives
        the tensors of a head by logistic regression. Real sites refuse such a term.
        """
        return {}


def overrides(term: Term, hook: str) -> bool:
    return getattr(type(term), hook) is not getattr(Term, hook)
