"""Class centres from a sample of the training images, where those are all in one place."""

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Images
from fedquad_flwr.evaluation.classifiers import class_centres
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.models.network import Network
from fedquad_flwr.seeds import generator

FEWEST, MOST = 10, 100  # images of each class: the more classes, the fewer
SAMPLE = 2000  # images in all, where FEWEST allows it


def sample_centres(network: Network, images: Images, rows: np.ndarray, least: int = 0) -> Tensor:
    """Each class's mean embedding over some of these rows; NaN for one with under `least` rows."""
    classes = len(network.spec.classes)
    rows = generator(0, "sample centres").permutation(rows)
    rows = rows[np.argsort(images.labels[rows], kind="stable")]
    labels = images.labels[rows]
    first, end = (np.searchsorted(labels, labels, side) for side in ("left", "right"))
    most = max(least, FEWEST, min(MOST, SAMPLE // classes))
    rows = np.sort(rows[(np.arange(len(rows)) - first < most) & (end - first >= least)])
    embeddings = embed(network, images.pixels, rows).cpu()
    return class_centres(embeddings, torch.tensor(images.labels[rows]), classes)
