"""Predictions to counts, and counts to a summary. Counts add up, so real sites send only those."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.evaluation.calibration import calibrated, calibration_error, gap_sums
from fedquad_flwr.evaluation.classifiers import Classifier, top_class
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors

PROTOCOLS = ("head", "knn", "probe")
MOST_IN_MATRIX = 1000  # classes; a whole confusion matrix of 10,000 would take 800 MB
BINS = 1024
LOG_ODDS = 4.0  # half of the bins lie within this of 0


@torch.no_grad()
def count(
    classify: Classifier,
    spec: ModelSpec,
    embeddings: Tensor,
    labels: Tensor,
    *,
    final: bool,
    released: np.ndarray | slice = slice(None),
    min_class_count: int = 0,
) -> Tensors:
    """What a model's own classifier gets right, as whole numbers that add up over sites.

    There is always `confusion`. A `final` model, whose `spec` is calibrated, adds `images` and
    `gaps` over the `released` rows, and with two classes `histograms`. A class with fewer than
    `min_class_count` images has an empty histogram, since it would show single images.
    """
    classes = len(spec.classes)
    counts = {"confusion": confusion(labels, top_class(classify, embeddings, classes), classes)}
    if final:
        counts |= gap_sums(classify, spec, embeddings[released], labels[released])
    if final and classes == 2:
        found = histograms(calibrated(classify(embeddings), spec), labels)
        counts["histograms"] = found * (found.sum(1, keepdim=True) >= min_class_count)
    return counts


def summarise(
    counts: Tensors, spec: ModelSpec, positive: int = 1, scores: Collection[str] = PROTOCOLS
) -> dict[str, Any]:
    """The entries of summary.json that a total of `count` gives.

    `counts` may also hold the confusion matrices `knn` and `probe`. A protocol that has no matrix,
    or isn't among `scores`, gets None. `positive` is the positive one of two classes.
    """
    own = counts.get("confusion")
    matrices = {name: counts.get(name) for name in scores}
    if "head" in scores and spec.head:
        matrices["head"] = own
    summary: dict[str, Any] = {
        measure.__name__: {
            name: None if (matrix := matrices.get(name)) is None else measure(matrix)
            for name in PROTOCOLS
        }
        for measure in (accuracy, balanced_accuracy, per_class_accuracy)
    }
    if own is not None and not spec.head:
        summary["centres_accuracy"] = accuracy(own)
    if "gaps" in counts:
        summary["calibration_error"] = calibration_error(counts)
    if "histograms" in counts:
        recall = per_class_accuracy(counts["confusion"])
        summary["binary"] = {
            "positive": spec.classes[positive],
            "auroc": auroc(counts["histograms"]),
            "sensitivity": recall[positive],
            "specificity": recall[1 - positive],
        }
    return summary


def confusion_shape(classes: int) -> tuple[int, int]:
    return classes, classes if classes <= MOST_IN_MATRIX else 2


def confusion(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Counts by true class (rows) and predicted class, on the CPU.

    Past MOST_IN_MATRIX classes there are only two columns: right, and wrong.
    """
    labels, predicted, (_, columns) = labels.cpu(), predicted.cpu(), confusion_shape(classes)
    cells = labels * columns + (predicted if columns == classes else predicted != labels)
    return cells.bincount(minlength=classes * columns).view(classes, columns)


def _right(matrix: Tensor) -> Tensor:
    return matrix.diagonal() if matrix.shape[0] == matrix.shape[1] else matrix[:, 0]


def accuracy(matrix: Tensor) -> float | None:
    """In percent; None without images."""
    total = int(matrix.sum())
    return 100 * int(_right(matrix).sum()) / total if total else None


def per_class_accuracy(matrix: Tensor) -> list[float | None]:
    """In percent; None for a class without images."""
    pairs = zip(_right(matrix).tolist(), matrix.sum(1).tolist(), strict=True)
    return [100 * right / total if total else None for right, total in pairs]


def balanced_accuracy(matrix: Tensor) -> float | None:
    """The mean accuracy of the classes that have images."""
    present = [each for each in per_class_accuracy(matrix) if each is not None]
    return float(np.mean(present)) if present else None


def histograms(logits: Tensor, labels: Tensor, exact: bool = False) -> Tensor:
    """Counts of two classes' images, by class (rows) and by the log-odds of the second class.

    The BINS bins are finest near 0, and hold any value. `exact` gives each value its own bin
    instead, and such counts can't be added to others.
    """
    log_odds = (logits[:, 1] - logits[:, 0]).cpu()
    if exact:
        values, bins = log_odds.unique(return_inverse=True)
    else:
        squashed = log_odds.double().div(LOG_ODDS).atan() / torch.pi + 0.5
        bins = (squashed * BINS).long().clamp(0, BINS - 1)
    width = len(values) if exact else BINS
    return (labels.cpu() * width + bins).bincount(minlength=2 * width).view(2, width)


def auroc(histograms: Tensor) -> float | None:
    """The chance that a positive outranks a negative; a shared bin counts half."""
    negatives, positives = histograms.double()
    pairs = float(negatives.sum() * positives.sum())
    wins = float((positives * (negatives.cumsum(0) - negatives / 2)).sum())
    return wins / pairs if pairs else None
