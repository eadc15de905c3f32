"""Calibration and its error, from whole numbers that add up over clients.

The temperature is the one at which the mean confidence equals the accuracy. Unlike the likelihood,
that needs only a number from 0 to 1 from each image, so that no wrong label can run away with it.
A classifier may still be too sure of its best guesses and too unsure of the rest, or the reverse.
A power on the distances between its logits evens that out.

With several labels an image, each known label is a decision between two classes, and an image
counts as the mean of its decisions.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from fedquad_flwr.data.splits.calibration_images import FEWEST, PLENTY, Selection
from fedquad_flwr.evaluation.classifiers import Classifier, classifier, in_pieces
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import subsample
from fedquad_flwr.evaluation.unknown import LOGIT_BINS, top_logit_counts, unknown_threshold
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.objectives.targets import TARGETS
from fedquad_flwr.tensors import Tensors

TEMPERATURES = 2.0 ** np.arange(-12, 16.5, 0.5)  # those that are tried
POWERS = (1.0, 0.8, 0.65, 0.5, 1.25)
FITTED = ("temperature", "power", "unknown_below")  # what calibration sets in a model's spec
ERROR_BINS = 15  # of equal width in confidence
ONE = 2**20  # a confidence of 1, in fixed point
MOST_IMAGES = 10_000  # of one split; more would cost time and tell nothing new
MOST_DECISIONS = 50_000  # images times labels, where an image has several
MOST_LOGITS = 10_000_000  # images times classes, since each is tried in every way


def calibrated(logits: Tensor, spec: ModelSpec) -> Tensor:
    """Logits in the same order, whose probabilities are the model's confidence."""
    if spec.power != 1:
        logits = TARGETS[spec.target].bent(logits, spec.power)
    return logits / (spec.temperature or 1.0)


def with_calibration(spec: ModelSpec, found: dict[str, Any]) -> ModelSpec:
    """`found` is what `fit` gave."""
    return replace(spec, **{name: found[name] for name in FITTED})


def no_confidence_sums() -> Tensors:
    """`confidence_sums` of no images."""
    ways = (len(POWERS), len(TEMPERATURES))
    shapes = {"images": (), "right": (), "confidences": ways, "errors": ways}
    shapes["top_logits"] = (LOGIT_BINS,)
    return {name: torch.zeros(shape, dtype=torch.int64) for name, shape in shapes.items()}


def confidence_sums(network: Network, centres: Tensor | None, selection: Selection) -> Tensors:
    """The count of the images and of those classified rightly; and for each power and temperature,
    their summed confidence and its summed squared error. With one label an image, `top_logits`
    is the histogram that the threshold for unknown images is set from."""

    def confidences(logits: Tensor) -> Tensor:
        bent = (_lags(logits).pow(power) for power in POWERS)
        scaled = (lags / -each for lags in bent for each in TEMPERATURES.tolist())
        odds = [each.clamp_min_(-40).exp_().sum(1) for each in scaled]  # smaller ones are slow
        return 1 / torch.stack(odds, 1)

    network, sums = copy.copy(network), no_confidence_sums()
    network.bf16 = False  # as `fedquad predict` computes
    classify, classes = classifier(network, centres), len(network.spec.classes)
    limit = MOST_LOGITS if network.spec.target == "one" else MOST_DECISIONS
    most = min(MOST_IMAGES, limit // classes)
    for images, rows in selection:
        rows = rows[subsample(len(rows), most)]
        embeddings, labels = embed(network, images.pixels, rows), torch.tensor(images.labels[rows])
        right, found = _judged(classify, network.spec, embeddings, labels, confidences)
        errors = (found - ONE * right).square() // ONE
        sums["images"] += len(rows)
        for name, each in {"right": right, "confidences": found, "errors": errors}.items():
            sums[name] += _for_images(each.sum(0), len(each), len(rows)).view(sums[name].shape)
        if network.spec.target == "one":
            sums["top_logits"] += top_logit_counts(classify, classes, embeddings)
    return sums


def fit(sums: Tensors) -> dict[str, Any]:
    """The values of `FITTED`, from the total of `confidence_sums`.

    Each power gets its own temperature, and the pair with the least squared error wins. On too
    few images the power is 1, and on fewer still there is no temperature.
    """
    images = int(sums["images"])
    if images < FEWEST:
        return {"temperature": None, "power": 1.0, "unknown_below": None}
    # Laplace's rule: being right on all of 20 images doesn't justify certainty.
    accuracy, logs = (int(sums["right"]) + 1) / (images + 2), np.log(TEMPERATURES)
    confidences, errors = (
        sums[name].numpy() / (ONE * images) for name in ("confidences", "errors")
    )
    fits = []
    for row in range(len(POWERS) if images >= PLENTY else 1):
        found = np.interp(-accuracy, -confidences[row], logs)  # they fall as the temperature rises
        near = np.argsort(abs(logs - found))[:4]  # the error is too curved for a straight line
        fits.append((Polynomial.fit(logs[near], errors[row, near], 3)(found), row, found))
    _, row, found = min(fits)
    # Three digits, so that machines which round differently store one value.
    temperature, threshold = float(f"{np.exp(found):.3g}"), unknown_threshold(sums["top_logits"])
    return {"temperature": temperature, "power": POWERS[row], "unknown_below": threshold}


def gap_sums(classify: Classifier, spec: ModelSpec, embeddings: Tensor, labels: Tensor) -> Tensors:
    """The count of the images, and in each bin their confidences less their right answers.

    `spec` says how the logits are calibrated.
    """

    def confidence(logits: Tensor) -> Tensor:
        return calibrated(logits, replace(spec, target="one")).softmax(1).amax(1, keepdim=True)

    right, found = _judged(classify, spec, embeddings, labels, confidence)
    bins = (found[:, 0] * ERROR_BINS - 1).clamp_min(0) // ONE
    gaps = right.new_zeros(ERROR_BINS).index_add_(0, bins, (found - ONE * right)[:, 0])
    return {"images": torch.tensor(len(labels)), "gaps": _for_images(gaps, len(right), len(labels))}


def calibration_error(sums: Tensors) -> float | None:
    """The expected calibration error in percent, from the total of `gap_sums`."""
    images = int(sums["images"])
    return 100 * int(sums["gaps"].abs().sum()) / (ONE * images) if images else None


def total(parts: list[Tensors], zero: Tensors) -> Tensors:
    """The sum of the parts under each name that `zero` has."""
    return {name: sum((part[name] for part in parts), start) for name, start in zero.items()}


def _lags(logits: Tensor) -> Tensor:
    """How far each logit is below its image's largest."""
    return logits.amax(1, keepdim=True) - logits


def _for_images(sums: Tensor, decisions: int, images: int) -> Tensor:
    """Sums over decisions, scaled as if each image had made one."""
    return (sums.double() * (images / max(decisions, 1))).round().long()


def _judged(
    classify: Classifier,
    spec: ModelSpec,
    embeddings: Tensor,
    labels: Tensor,
    confidences: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Rows by decision: 1 if it is right, and its `confidences` in fixed point."""

    def judge(rows: Tensor) -> Tensor:
        logits, answers = TARGETS[spec.target].decisions(classify(embeddings[rows]), labels[rows])
        fixed = (ONE * confidences(logits)).nan_to_num().round().long()
        return torch.cat([(logits.argmax(1) == answers).long()[:, None], fixed], 1)

    labels, rows = labels.to(embeddings.device), torch.arange(len(labels), device=embeddings.device)
    found = in_pieces(judge, rows, len(spec.classes)).cpu()
    return found[:, :1], found[:, 1:]
