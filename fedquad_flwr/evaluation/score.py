"""One way to score every method."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.classifiers import (
    centre_logits,
    class_centres,
    headless_labels,
    top_class,
)
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import Geometry, centre_shift, geometry, subsample
from fedquad_flwr.evaluation.scores import (
    PROTOCOLS,
    accuracies,
    auroc,
    binary_scores,
    confusion,
    log_odds,
)
from fedquad_flwr.evaluation.threads import single_threaded_ops
from fedquad_flwr.models.network import Network

KEPT_EMBEDDINGS = 2000


@dataclass(frozen=True)
class Scores:
    """What one evaluation found. The tensors are on the CPU."""

    classes: tuple[str, ...]
    labels: Tensor
    embeddings: Tensor
    predictions: dict[str, Tensor]  # of head, knn, probe and centres, those that were computed
    geometry: Geometry
    test_centres: Tensor
    train_centres: Tensor | None
    binary: dict[str, Any] | None
    reported: tuple[str, ...]  # of the predictions; the head's also serve sites and validation

    def confusions(self) -> dict[str, Tensor]:
        return {
            name: confusion(self.labels, predicted, len(self.classes))
            for name, predicted in self.predictions.items()
            if name in self.reported
        }

    def summary(self, previous_centres: Tensor | None = None) -> dict[str, Any]:
        """Plain values for JSON. An earlier evaluation's `test_centres` give `centre_shift`."""
        shift = centre_shift(previous_centres, self.test_centres)
        return {
            **accuracies(self.confusions()),
            "separation": self.geometry.separation,
            "embedding": asdict(self.geometry) | {"centre_shift": shift},
            **({} if self.binary is None else {"binary": self.binary}),
        }

    def analysis(self) -> dict[str, np.ndarray]:
        """The arrays that the report draws."""
        kept = subsample(len(self.labels), KEPT_EMBEDDINGS)
        return {
            "embeddings": self.embeddings.numpy()[kept],
            "labels": self.labels.numpy()[kept],
            **{f"confusion_{name}": each.numpy() for name, each in self.confusions().items()},
        }


@torch.no_grad()
@single_threaded_ops()
def score(
    network: Network,
    dataset: Dataset,
    train_index: np.ndarray | None,
    *,
    full: bool,
    scores: Collection[str] = PROTOCOLS,
    test: Images | None = None,
    test_index: np.ndarray | None = None,
    positive: int | None = None,
) -> Scores:
    """Score on `test[test_index]`, by default all the data set's test images.

    `full` adds those of kNN and the probe that are in `scores`, from `dataset.train[train_index]`,
    and the class centres if one of them is or if there is no head. It embeds the test images in
    fp32, so that their labels are the ones that any machine predicts.
    `positive` is a two-class problem's positive class, by default the second.
    """
    classes = len(dataset.classes)
    with _in_fp32(network, full):
        queries, labels = _embedded(network, dataset.test if test is None else test, test_index)
    logits: dict[str, Callable[[Tensor], Tensor]] = {}
    if network.head is not None:
        logits["head"] = network.head
    predictions, centres = {}, None
    if full and (network.head is None or set(scores) - {"head"}):
        train, train_labels = _embedded(network, dataset.train, train_index)
        predictions = headless_labels(scores, train, train_labels, queries, classes)
        centres = class_centres(train, train_labels, classes)
        logits["centres"] = partial(centre_logits, centres=centres)
    predictions |= {name: top_class(each, queries, classes) for name, each in logits.items()}
    binary = None
    if classes == 2 and logits:
        shipped = logits["head" if "head" in logits else "centres"](queries)
        binary = _binary(shipped, labels, 1 if positive is None else positive, dataset.classes)
    return Scores(
        classes=dataset.classes,
        labels=labels.cpu(),
        embeddings=queries.cpu(),
        predictions={name: each.cpu() for name, each in predictions.items()},
        geometry=geometry(queries, labels),
        test_centres=class_centres(queries, labels, classes).cpu(),
        train_centres=None if centres is None else centres.cpu(),
        binary=binary,
        reported=(*scores, "centres"),
    )


def _embedded(network: Network, images: Images, index: np.ndarray | None) -> tuple[Tensor, Tensor]:
    labels = images.labels if index is None else images.labels[index]
    if not len(labels):
        raise FedQuadError("there are no images to score the model on")
    embeddings = embed(network, images.pixels, index)
    if not embeddings.square().sum().isfinite():
        raise FedQuadError("the model's embeddings are not finite: it diverged (lower local.lr)")
    return embeddings, torch.tensor(labels, device=embeddings.device)


def _binary(
    logits: Tensor, labels: Tensor, positive: int, classes: tuple[str, ...]
) -> dict[str, Any]:
    area = auroc(log_odds(logits, positive), labels == positive)
    matrix = confusion(labels, logits.argmax(1), 2)
    return binary_scores(matrix, area, positive, classes)


@contextmanager
def _in_fp32(network: Network, wanted: bool) -> Iterator[None]:
    bf16 = network.bf16
    network.bf16 = bf16 and not wanted
    try:
        yield
    finally:
        network.bf16 = bf16
