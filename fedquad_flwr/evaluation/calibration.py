"""Temperature scaling and the calibration error, from whole numbers that add up over clients.

The temperature is the one at which the mean confidence equals the accuracy. Unlike the likelihood,
that needs only a number from 0 to 1 from each image, so that no wrong label can run away with it.
"""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.calibration_images import FEWEST, Selection
from fedquad_flwr.evaluation.classifiers import centre_logits, in_pieces
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import subsample
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors

TEMPERATURES = 2.0 ** np.arange(-12, 16.5, 0.5)  # those that are tried
ERROR_BINS = 15  # of equal width in confidence
ONE = 2**20  # a confidence of 1, in fixed point
MOST_IMAGES = 10_000  # of one split; more would cost time and tell nothing new

Classifier = Callable[[Tensor], Tensor]  # embeddings to logits


def classifier(network: Network, centres: Tensor | None) -> Classifier:
    """The head, or without one nearness to the class centres. It is not yet calibrated."""
    if network.head is not None:
        return network.head
    assert centres is not None
    return partial(centre_logits, centres=centres.to(network.mean.device))


def calibrated(logits: Tensor, spec: ModelSpec) -> Tensor:
    """Logits in the same order, whose softmax is the model's confidence."""
    if spec.power != 1:
        logits = -_lags(logits).pow(spec.power)
    return logits / (spec.temperature or 1.0)


def no_confidence_sums() -> Tensors:
    """`confidence_sums` of no images."""
    shapes = {"images": (), "right": (), "confidences": TEMPERATURES.shape}
    return {name: torch.zeros(shape, dtype=torch.int64) for name, shape in shapes.items()}


def confidence_sums(network: Network, centres: Tensor | None, selection: Selection) -> Tensors:
    """The count of the images, of those classified rightly, and at each temperature their
    summed confidence. They are embedded in fp32, as `fedquad predict` does."""
    network, sums = copy.copy(network), no_confidence_sums()
    network.bf16 = False
    for images, rows in selection:
        rows = rows[subsample(len(rows), MOST_IMAGES)]
        embeddings, labels = embed(network, images.pixels, rows), torch.tensor(images.labels[rows])
        right, confidences = _judged(network, centres, embeddings, labels, TEMPERATURES.tolist())
        sums["images"] += len(rows)
        sums["right"] += right.sum()
        sums["confidences"] += confidences.sum(0)
    return sums


def fit_temperature(sums: Tensors) -> float | None:
    """From the total of `confidence_sums`; None if the images are too few."""
    images = int(sums["images"])
    if images < FEWEST:
        return None
    # Laplace's rule: being right on all of 20 images doesn't justify certainty.
    accuracy = (int(sums["right"]) + 1) / (images + 2)
    confidences = sums["confidences"].numpy() / (ONE * images)  # they fall as the temperature rises
    found = np.exp(np.interp(-accuracy, -confidences, np.log(TEMPERATURES)))
    return float(f"{found:.3g}")  # so that machines which round differently store one value


def gap_sums(
    network: Network,
    centres: Tensor | None,
    temperature: float | None,
    embeddings: Tensor,
    labels: Tensor,
) -> Tensors:
    """The count of the images, and in each bin their confidences less their right answers."""
    right, confidences = _judged(network, centres, embeddings, labels, [temperature or 1.0])
    bins = (confidences[:, 0] * ERROR_BINS - 1).clamp_min(0) // ONE
    gaps = right.new_zeros(ERROR_BINS).index_add_(0, bins, confidences[:, 0] - ONE * right)
    return {"images": torch.tensor(len(labels)), "gaps": gaps}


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


def _judged(
    network: Network,
    centres: Tensor | None,
    embeddings: Tensor,
    labels: Tensor,
    temperatures: list[float],
) -> tuple[Tensor, Tensor]:
    """For each image, 1 if it is classified rightly, and its confidence at each temperature."""
    classify = classifier(network, centres)

    def judge(piece: Tensor) -> Tensor:
        logits = classify(piece)
        top, predicted = logits.max(1, keepdim=True)
        below = logits - top
        odds = torch.stack([(below / each).exp_().sum(1) for each in temperatures], 1)
        return torch.cat([predicted, (ONE / odds).nan_to_num().round().long()], 1)

    found = in_pieces(judge, embeddings.to(network.mean.device), len(network.spec.classes)).cpu()
    return (found[:, 0] == labels.cpu()).long(), found[:, 1:]
