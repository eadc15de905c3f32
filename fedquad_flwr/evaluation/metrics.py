"""Predictions to counts, and counts to a summary. Counts add up, so real sites send only those."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.evaluation.calibration import calibrated, calibration_error, gap_sums
from fedquad_flwr.evaluation.classifiers import Classifier, predicted_labels
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.objectives.targets import TARGETS, target_of
from fedquad_flwr.tensors import Tensors

PROTOCOLS = ("head", "knn", "probe")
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
    `min_class_count` images has an empty histogram, since it would show single images. With
    several labels an image, each label always has `histograms`, under the same threshold.
    """
    classes = len(spec.classes)
    counts = {"confusion": confusion(labels, predicted_labels(classify, embeddings, spec), classes)}
    if final:
        counts |= gap_sums(classify, spec, embeddings[released], labels[released])
    if spec.target == "several":
        found = torch.stack([*label_histograms(calibrated(classify(embeddings), spec), labels)])
        counts["histograms"] = found * (found.sum(2, keepdim=True) >= min_class_count)
    elif final and classes == 2:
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
    if spec.target == "several":  # no image is of one class, so the means by class have no meaning
        summary["balanced_accuracy"] = summary["per_class_accuracy"] = dict.fromkeys(PROTOCOLS)
        summary["auroc"] = auroc_by_label(spec.classes, counts["histograms"])
    elif "histograms" in counts:
        recall = per_class_accuracy(counts["confusion"])
        summary["binary"] = {
            "positive": spec.classes[positive],
            "auroc": auroc(counts["histograms"]),
            "sensitivity": recall[positive],
            "specificity": recall[1 - positive],
        }
    return summary


def merit(summary: dict[str, Any]) -> float | None:
    """What validation goes by, in percent: the accuracy, or with several labels the mean AUROC.

    It is None if there were too few images to tell.
    """
    if "auroc" not in summary:
        return summary.get("centres_accuracy", summary["accuracy"]["head"])
    return None if summary["auroc"]["mean"] is None else 100 * summary["auroc"]["mean"]


def confusion(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Counts by true class (rows) and predicted class, on the CPU.

    For very many classes, or several labels, there are only two columns: right, and wrong.
    """
    return target_of(labels).confusion(labels.cpu(), predicted.cpu(), classes)


def right(matrix: Tensor) -> Tensor:
    return matrix.diagonal() if matrix.shape[0] == matrix.shape[1] else matrix[:, 0]


def accuracy(matrix: Tensor) -> float | None:
    """In percent; None without images."""
    total = int(matrix.sum())
    return 100 * int(right(matrix).sum()) / total if total else None


def per_class_accuracy(matrix: Tensor) -> list[float | None]:
    """In percent; None for a class without images."""
    pairs = zip(right(matrix).tolist(), matrix.sum(1).tolist(), strict=True)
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


def label_histograms(logits: Tensor, labels: Tensor, exact: bool = False) -> Iterator[Tensor]:
    """For each of several labels, `histograms` of the images that lack it and that have it."""
    for own_logits, own_labels in zip(logits.cpu().T, labels.cpu().T, strict=True):
        yield histograms(*TARGETS["several"].decisions(own_logits, own_labels), exact)


def auroc_by_label(names: Sequence[str], counts: Iterable[Tensor]) -> dict[str, Any]:
    """The `auroc` entry of summary.json. A label without images on both sides has None."""
    labels = {
        name: {"auroc": auroc(each), "present": int(each[1].sum()), "absent": int(each[0].sum())}
        for name, each in zip(names, counts, strict=True)
    }
    scored = [row["auroc"] for row in labels.values() if row["auroc"] is not None]
    return {"mean": fmean(scored) if scored else None, "labels": labels}
