"""When a model answers "unknown": if even the largest logit of an image is unusually low.

The threshold comes from a histogram of the calibration images' largest logits. Histograms add up
over clients, so no single image's value has to leave a site.
"""

import math

import torch
from torch import Tensor

from fedquad_flwr.evaluation.classifiers import Classifier, in_pieces

FALSE_ALARMS = 0.05  # the share of the images of known classes that may be called unknown
# The scale of the logits depends on the method. So the bins are evenly spaced within FINEST of 0,
# and beyond that each is 0.8% wider than the last, up to LARGEST on either side.
LOGIT_BINS, FINEST, LARGEST = 4096, 0.01, 1e5
_STEP = 2 * math.asinh(LARGEST / FINEST) / LOGIT_BINS


def top_logit_counts(classify: Classifier, classes: int, embeddings: Tensor) -> Tensor:
    """The histogram of the images' largest logits, before calibration."""
    largest = in_pieces(lambda piece: classify(piece).amax(1), embeddings, classes).cpu().double()
    bins = ((largest / FINEST).asinh() / _STEP).nan_to_num().floor() + LOGIT_BINS // 2
    return bins.clamp(0, LOGIT_BINS - 1).long().bincount(minlength=LOGIT_BINS)


def unknown_threshold(counts: Tensor) -> float | None:
    """From the total of `top_logit_counts`, which takes 19 images or more. None if it is empty.

    A new image falls under the k-th lowest of n others with a chance of k / (n + 1). The threshold
    is the lower edge of that image's bin, so the chance is at most FALSE_ALARMS.
    """
    if not counts.any():
        return None
    rank = max(math.floor(FALSE_ALARMS * (int(counts.sum()) + 1)), 1)
    lowest = int(torch.searchsorted(counts.cumsum(0), rank))
    # Rounded, so that machines whose sinh differs in the last bit store one value.
    return float(f"{FINEST * math.sinh((lowest - LOGIT_BINS // 2) * _STEP):.6g}")
