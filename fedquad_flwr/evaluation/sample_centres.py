"""Class centres for a model with a head, which needs them only to enrol more classes.

They are means over a sample of the training images, from whole numbers that add up over clients.
"""

import copy

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Images
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors

ONE = 2**16  # in fixed point
FEWEST, MOST = 5, 50  # images of each class at one holder: the more classes, the fewer
SAMPLE = 2000  # images in all, where FEWEST allows it
MOST_NUMBERS = 2**22  # in all the centres; past it a model goes without


def wants_sample_centres(spec: ModelSpec) -> bool:
    return spec.head and len(spec.classes) * spec.embedding <= MOST_NUMBERS


def no_centre_sums(spec: ModelSpec) -> Tensors:
    """`centre_sums` of no images."""
    sums = torch.zeros(len(spec.classes), spec.embedding, dtype=torch.int64)
    return {"sums": sums, "counts": sums[:, 0].clone()}


def centre_sums(network: Network, images: Images, rows: np.ndarray, least: int) -> Tensors:
    """By class, the `sums` of some of these rows' embeddings, and their `counts`.

    A class with fewer than `least` rows is zeros, and no sample is smaller than that.
    """
    network, found = copy.copy(network), no_centre_sums(network.spec)
    network.bf16 = False  # as `fedquad predict` computes
    classes = len(network.spec.classes)
    rows = generator(0, "sample centres").permutation(rows)
    rows = rows[np.argsort(images.labels[rows], kind="stable")]
    labels = images.labels[rows]
    first, end = (np.searchsorted(labels, labels, side) for side in ("left", "right"))
    most = max(least, FEWEST, min(MOST, SAMPLE // classes))
    rows = np.sort(rows[(np.arange(len(rows)) - first < most) & (end - first >= least)])
    fixed = (ONE * embed(network, images.pixels, rows).cpu().double()).nan_to_num().round().long()
    chosen = torch.tensor(images.labels[rows])
    found["sums"].index_add_(0, chosen, fixed)
    return found | {"counts": chosen.bincount(minlength=classes)}


def sample_centres(total: Tensors) -> Tensor:
    """From the total of `centre_sums`. A class that nobody reported has a row of NaN."""
    counts = total["counts"][:, None]
    return (total["sums"].double() / (ONE * counts)).float().masked_fill(counts == 0, torch.nan)
