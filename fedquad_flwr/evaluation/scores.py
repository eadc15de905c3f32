"""Scores from counts. Counts add up over sites, so these serve a deployment too."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

PROTOCOLS = ("head", "knn", "probe")
MOST_IN_MATRIX = 1000  # classes; a whole confusion matrix of 10,000 would take 800 MB
BINS = 1024
LOG_ODDS = 4.0  # half of the bins lie within this of 0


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


def log_odds(logits: Tensor, positive: int) -> Tensor:
    """The score that ranks images in a two-class problem."""
    return logits[:, positive] - logits[:, 1 - positive]


def score_histograms(scores: Tensor, is_positive: Tensor) -> Tensor:
    """(2, BINS) counts of log-odds, negatives first. Bins are finest near 0 and hold any score."""
    squashed = scores.cpu().double().div(LOG_ODDS).atan() / torch.pi + 0.5
    bins = (squashed * BINS).long().clamp(0, BINS - 1)
    return (is_positive.cpu() * BINS + bins).bincount(minlength=2 * BINS).view(2, BINS)


def auroc_from_histograms(histograms: Tensor) -> float | None:
    """The chance that a positive outranks a negative; a shared bin counts half."""
    negatives, positives = histograms.double()
    pairs = float(negatives.sum() * positives.sum())
    wins = float((positives * (negatives.cumsum(0) - negatives / 2)).sum())
    return wins / pairs if pairs else None


def auroc(scores: Tensor, is_positive: Tensor) -> float | None:
    """Exact, with ties counting half; None unless both classes are there."""
    values, ranks = scores.cpu().unique(return_inverse=True)
    cells = is_positive.cpu() * len(values) + ranks
    return auroc_from_histograms(cells.bincount(minlength=2 * len(values)).view(2, -1))


def binary_scores(
    matrix: Tensor, area: float | None, positive: int, classes: tuple[str, ...]
) -> dict[str, Any]:
    """The `binary` entry of a summary."""
    recall = per_class_accuracy(matrix)
    return {
        "positive": classes[positive],
        "auroc": area,
        "sensitivity": recall[positive],
        "specificity": recall[1 - positive],
    }


def accuracies(matrices: dict[str, Tensor]) -> dict[str, Any]:
    """A summary's accuracies from each protocol's confusion matrix; None for one that has none."""
    return {
        measure.__name__: {
            name: measure(matrices[name]) if name in matrices else None for name in PROTOCOLS
        }
        for measure in (accuracy, balanced_accuracy, per_class_accuracy)
    }
