"""How a run's models are scored: by the server in a simulation, or with the help of real sites."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fedquad_flwr.client.own_head import OwnHead
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.splits.calibration_images import FEWEST
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import fit, no_confidence_sums
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    summary: dict[str, Any]  # plain values, under the names of summary.json
    analysis: dict[str, np.ndarray] = field(default_factory=dict)
    test_centres: Tensor | None = None
    train_centres: Tensor | None = None


def uncalibrated() -> dict[str, Any]:
    """The `calibration` entry of a model that has none."""
    return fit(no_confidence_sums()) | {"source": None, "images": 0}


class Scorer(ABC):
    """Each `model` that it is given holds the weights to be scored."""

    def __init__(self, cfg: Config, classes: tuple[str, ...]) -> None:
        name = cfg.eval.positive_class
        if name is not None and (len(classes) != 2 or name not in classes):
            raise FedQuadError(
                f"eval.positive_class={name} must be one of two classes, and they are "
                f"{some(classes)}"
            )
        self.cfg, self.positive = cfg, 1 if name is None else classes.index(name)
        self.traffic: dict[str, int] = {}  # the bytes that scoring has sent, `down` and `up`
        self.known_centres: Tensor | None = None  # of a private model without a head
        self.known_calibration: dict[str, Any] | None = None  # of a model that has one already

    @abstractmethod
    def evaluate(
        self,
        model: Replica,
        final: bool,
        previous: Tensor | None,
        unseen: Sequence[int] = (),
        centres: Tensor | None = None,
    ) -> Evaluation:
        """On the test images. `previous` is the last evaluation's `test_centres`.

        The `final` model is calibrated first. `unseen` lists the clients that never trained it,
        and `centres` are those that real sites store with its head.
        """

    @property
    @abstractmethod
    def validates(self) -> bool:
        """Whether there are validation images: a given val split, or those of `eval.validation`."""

    @abstractmethod
    def validate(self, model: Replica) -> float | None:
        """The `metrics.merit` on the validation images."""

    @abstractmethod
    def score_personal(
        self, model: Replica, weights: Tensors, states: ClientStates, clients: list[int]
    ) -> dict[int, float]:
        """For those of `clients` with test images of their own, the accuracy on them of the
        shared `weights` under the local layers in the client's state."""

    def score_by_client(
        self, network: Network, centres: Tensor | None, clients: list[int]
    ) -> dict[int, float] | None:
        """The same for one model that they all use. None if only the clients can tell."""
        return None

    @abstractmethod
    def own_heads(self, model: Replica, centres: Tensor | None) -> dict[int, OwnHead]:
        """For each site that trains, its choice between its own head and the final `model`'s."""

    def count(self, sent: dict[str, int]) -> None:
        """Add an exchange's bytes to `traffic`."""
        self.traffic |= {way: self.traffic.get(way, 0) + count for way, count in sent.items()}

    def own_centres(self, model: Replica) -> Tensor | None:
        """The class centres, or None if the clients must be asked for them."""
        return None

    def untrained(self, model: Replica) -> dict[str, Any] | None:
        """The scores of such a network before any training, where they can be had."""
        return None

    def calibrate(
        self,
        reserved: int,
        held_out: bool,
        unseen: Sequence[int],
        measure: Callable[[Sequence[int] | None], Tensors],
    ) -> dict[str, Any]:
        """The `calibration` entry of summary.json.

        It uses the `reserved` images if they are enough, and else those of the `unseen` clients.
        `held_out` says whether any were taken from the training images. `measure` gives the total
        `confidence_sums` of some clients' training images, or for None of the reserved images.
        """
        if not self.cfg.eval.calibrate:
            return uncalibrated()
        if self.known_calibration:
            return self.known_calibration
        if reserved >= FEWEST:
            held_out = held_out and not self.cfg.eval.validation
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
            return uncalibrated()
        log.info("calibrated on %s (%s images)", source, f"{images:,}")
        return found | {"source": source, "images": images}
