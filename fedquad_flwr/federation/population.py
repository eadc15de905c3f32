"""The clients of a run, as the server sees them: virtual ones, or real sites."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import normalisation, some
from fedquad_flwr.data.splits.calibration_images import FEWEST
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import fit, no_confidence_sums
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.models.backbones import fitted_size, pretrained_normalisation
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    summary: dict[str, Any]  # plain values, under the names of summary.json
    analysis: dict[str, np.ndarray] = field(default_factory=dict)
    test_centres: Tensor | None = None
    train_centres: Tensor | None = None


class Population(ABC):
    cfg: Config  # with the settings that were left to us filled in
    spec: ModelSpec
    replica: Replica  # the server's, for scoring and saving
    sizes: np.ndarray  # each client's training images
    timeout: float | None  # for an exchange

    @abstractmethod
    def groups(self, clients: list[int], most: int) -> list[list[int]]:
        """The clients that travel in one message, about `most` at the most."""

    @abstractmethod
    def address(self, task: Task) -> Task | None:
        """The task with what its clients need to find their images; None if they are away."""

    @abstractmethod
    def evaluate(
        self, weights: Tensors, final: bool, previous: Tensor | None, unseen: Sequence[int] = ()
    ) -> Evaluation:
        """On the test images. `previous` is the last evaluation's `test_centres`.

        The `final` model is calibrated first. `unseen` lists the clients that never trained it.
        """

    @abstractmethod
    def reserved_images(self) -> int:
        """How many validation or held-out images there are to calibrate on."""

    @abstractmethod
    def validate(self, weights: Tensors) -> float:
        """The accuracy on the validation images."""

    @abstractmethod
    def score_alone(self, client: int, weights: Tensors) -> dict[str, float | None]:
        """One client's own model, on its `own` test images and on `all`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The entries of summary.json that are known before training."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps, to resume with the same clients."""

    def key(self, client: int) -> str:
        """A site's name, or a virtual client's number."""
        return str(client)

    def name(self, client: int) -> str:
        key = self.key(client)
        return f"client {key}" if key == str(client) else f"site {key!r}"

    def greet(self) -> None:  # noqa: B027
        """Once, before the first round."""

    def refresh(self) -> None:  # noqa: B027
        """Before a round, take in the clients that have come since the last."""

    def inspect(self, task: Task, reply: Reply, sent: Tensors) -> None:  # noqa: B027
        """Raise BadUpdate unless the reply fits what was `sent` to every client."""

    def untrained(self) -> dict[str, Any] | None:
        """The untrained network's scores."""
        return None

    def calibrate(
        self, unseen: Sequence[int], measure: Callable[[Sequence[int] | None], Tensors]
    ) -> dict[str, Any]:
        """The `calibration` entry of summary.json, from one call of `measure` at the most.

        That gives the total `confidence_sums` of some clients' training images, or for None of
        the reserved images.
        """
        uncalibrated = fit(no_confidence_sums()) | {"source": None, "images": 0}
        if not self.cfg.eval.calibrate:
            return uncalibrated
        if self.reserved_images() >= FEWEST:
            held_out = not self.cfg.eval.validation and self.holds_out_images()
            source, sums = "held-out images" if held_out else "validation images", measure(None)
        else:
            source, sums = "clients that never trained", measure(unseen)
        found, images = fit(sums), int(sums["images"])
        if found["temperature"] is None:
            log.info(
                "the model is uncalibrated: that takes %d images that it wasn't trained on, and "
                "there are %d (docs/calibration.md says which images count)",
                FEWEST, images,
            )  # fmt: skip
            return uncalibrated
        log.info("calibrated on %s (%s images)", source, f"{images:,}")
        return found | {"source": source, "images": images}

    def holds_out_images(self) -> bool:
        return bool(self.cfg.eval.calibration_share)

    def initial_replica(self, spec: ModelSpec, device: str = "cpu", bf16: bool = False) -> Replica:
        return Replica(initial_network(spec, self.cfg.seed), device, bf16)


def model_spec(
    cfg: Config,
    classes: tuple[str, ...],
    size: int,
    channels: int,
    moments: np.ndarray,
    range_: tuple[float, ...] | None,
) -> ModelSpec:
    if len(classes) < 2:
        raise FedQuadError(f"training needs two classes or more, and the data has {some(classes)}")
    model, head = cfg.model, any(term.needs_head for term in build_terms(cfg.method))
    mean, std = pretrained_normalisation(model.backbone, channels) or normalisation(moments)
    return ModelSpec(
        model.backbone,
        model.embedding,
        head,
        model.frozen,
        classes,
        size,
        channels,
        mean,
        std,
        range=range_,
        backbone_size=None if cfg.data.rules == 1 else fitted_size(model.backbone, size, channels),
    )


def positive_class(cfg: Config, classes: tuple[str, ...]) -> int:
    name = cfg.eval.positive_class
    if name is None:
        return 1
    if len(classes) != 2 or name not in classes:
        raise FedQuadError(
            f"eval.positive_class={name} must be one of two classes, and they are {some(classes)}"
        )
    return classes.index(name)
