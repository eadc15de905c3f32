"""Scoring a model on test images that are all in one place."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.labels import label_sets, strata
from fedquad_flwr.data.splits.calibration_images import Selection
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import metrics
from fedquad_flwr.evaluation.classifiers import (
    centre_logits,
    class_centres,
    classifier,
    headless_labels,
    predicted_labels,
    top_class,
)
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import centre_shift, geometry, subsample
from fedquad_flwr.evaluation.threads import single_threaded_ops
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.objectives.targets import TARGETS

KEPT_EMBEDDINGS = 2000


class Scores:
    """A model's predictions for some test embeddings, and all that is reported of them.

    `centres` are the classes' mean training embeddings, which a model without a head classifies by.
    `others` holds the labels that kNN and the probe gave. `scores` names the protocols to report,
    and `positive` the positive one of two classes.
    """

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        centres: Tensor | None,
        embeddings: Tensor,
        labels: Tensor,
        others: dict[str, Tensor],
        scores: Collection[str] = metrics.PROTOCOLS,
        positive: int = 1,
    ) -> None:
        self.spec, self.embeddings, self.labels = network.spec, embeddings, labels.cpu()
        self.scores, self.positive, self.classes = scores, positive, len(self.spec.classes)
        self.train_centres = None if centres is None else centres.cpu()
        # Where a score needs classes, images with the same several labels are of one class.
        self.label_sets = torch.from_numpy(label_sets(self.labels.numpy()))
        sets = max(self.classes, int(self.label_sets.max()) + 1)
        self.test_centres = class_centres(embeddings.cpu(), self.label_sets, sets)
        self.predictions = {name: each.cpu() for name, each in others.items()}
        self.own = "head" if self.spec.head else "centres"  # what `fedquad predict` uses
        if self.spec.head or centres is not None:
            self.classify = copy.deepcopy(classifier(network, centres))  # the network may train on
            self.predictions[self.own] = predicted_labels(
                self.classify, embeddings, self.spec
            ).cpu()

    @torch.no_grad()
    @single_threaded_ops()
    def summary(
        self, previous_centres: Tensor | None = None, calibrated: ModelSpec | None = None
    ) -> dict[str, Any]:
        """Plain values for JSON. An earlier evaluation's `test_centres` give `centre_shift`, and
        the final model's `calibrated` spec gives `calibration_error`."""
        counts, tested = self._confusions(), (self.embeddings, self.labels)
        if self.own in self.predictions:
            spec, final = calibrated or self.spec, calibrated is not None
            counts |= metrics.count(self.classify, spec, *tested, final=final)
            if self.classes == 2 and self.spec.target == "one":
                logits = self.classify(self.embeddings)
                counts["histograms"] = metrics.histograms(logits, self.labels, exact=True)
        shape = geometry(self.embeddings, self.label_sets.to(self.embeddings.device))
        shift = centre_shift(previous_centres, self.test_centres)
        summary = metrics.summarise(counts, self.spec, self.positive, self.scores)
        embedding = asdict(shape) | {"centre_shift": shift}
        return summary | self._auroc() | {"separation": shape.separation, "embedding": embedding}

    def merit(self) -> float | None:
        """What validation goes by."""
        return metrics.merit({"accuracy": {"head": self.accuracy()}} | self._auroc())

    def accuracy(self) -> float:
        """By the model's own classifier, in percent."""
        return 100 * int(self._right().sum()) / len(self.labels)

    def by_site(self, names: Sequence[str], sites: np.ndarray | None) -> dict[str, dict[str, Any]]:
        """Each site's `test_images` and `accuracy`. `sites` has each image's place in `names`."""
        if sites is None or not names:
            return {}
        images, right = (
            np.bincount(each, minlength=len(names)).tolist()
            for each in (sites, sites[self._right()])
        )
        return {
            name: {"test_images": total, "accuracy": 100 * hits / total if total else None}
            for name, total, hits in zip(names, images, right, strict=True)
        }

    def analysis(self) -> dict[str, np.ndarray]:
        """The arrays that the report draws."""
        kept = subsample(len(self.labels), KEPT_EMBEDDINGS)
        return {
            "embeddings": self.embeddings.cpu().numpy()[kept],
            "labels": strata(self.labels.numpy())[kept],
            **{f"confusion_{name}": each.numpy() for name, each in self._confusions().items()},
        }

    def _right(self) -> np.ndarray:
        return TARGETS[self.spec.target].right(self.predictions[self.own], self.labels).numpy()

    @torch.no_grad()
    def _auroc(self) -> dict[str, Any]:
        """Of several labels. With all the images at hand it is exact, and needs no bins."""
        if self.spec.target == "one":
            return {}
        found = metrics.label_histograms(self.classify(self.embeddings), self.labels, exact=True)
        return {"auroc": metrics.auroc_by_label(self.spec.classes, found)}

    def _confusions(self) -> dict[str, Tensor]:
        return {
            name: metrics.confusion(self.labels, predicted, self.classes)
            for name, predicted in self.predictions.items()
            if name in (*self.scores, "centres")
        }


@torch.no_grad()
@single_threaded_ops()
def score(
    network: Network,
    dataset: Dataset,
    train_index: np.ndarray | None,
    *,
    full: bool,
    scores: Collection[str] = metrics.PROTOCOLS,
    instead: Selection | None = None,
    positive: int = 1,
    known_centres: Tensor | None = None,
) -> Scores:
    """Score on the data set's test images, or on others `instead`.

    `full` adds those of kNN and the probe that are in `scores`, from `dataset.train[train_index]`,
    and the class centres if one of them is or if there is no head. It embeds the test images in
    fp32, so that their labels are the ones that any machine predicts. kNN and the probe pick one
    class, so they are left out where an image has several labels. A model without a head
    classifies by its `known_centres`, if it has any.
    """
    classes, exact = len(dataset.classes), copy.copy(network)
    exact.bf16 = network.bf16 and not full
    parts = [_embedded(exact, *each) for each in instead or ()]
    parts = parts or [_embedded(exact, dataset.test, None)]
    queries, labels = map(torch.cat, zip(*parts, strict=True))
    others, centres = {}, None
    lacks_centres = network.head is None and known_centres is None
    if full and dataset.target == "one" and (lacks_centres or set(scores) - {"head"}):
        train, train_labels = _embedded(network, dataset.train, train_index)
        others = headless_labels(scores, train, train_labels, queries, classes)
        centres = class_centres(train, train_labels, classes)
    if known_centres is not None:
        centres = known_centres.to(queries.device)
    if centres is not None and network.head is not None:  # to compare with the head
        others["centres"] = top_class(partial(centre_logits, centres=centres), queries, classes)
    return Scores(network, centres, queries, labels, others, scores, positive)


def _embedded(network: Network, images: Images, index: np.ndarray | None) -> tuple[Tensor, Tensor]:
    labels = images.labels if index is None else images.labels[index]
    if not len(labels):
        raise FedQuadError("there are no images to score the model on")
    embeddings = embed(network, images.pixels, index)
    if not embeddings.square().sum().isfinite():
        raise FedQuadError("the model's embeddings are not finite: it diverged (lower local.lr)")
    return embeddings, torch.tensor(labels, device=embeddings.device)
