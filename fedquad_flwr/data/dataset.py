"""A decoded data set, as it lies in the cache."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Images:
    """One split."""

    pixels: np.ndarray  # (N, height, width, channels) uint8, mapped from the cache
    labels: np.ndarray  # (N,) int64, indices into Dataset.classes
    sites: np.ndarray | None = None  # (N,) int64, indices into Dataset.sites
    groups: np.ndarray | None = None  # (N,) int64; a held-out split never cuts through one

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    folder: Path  # in the cache; its name changes whenever the content does
    classes: tuple[str, ...]
    sites: tuple[str, ...]  # sorted; empty unless the data comes split by site
    train: Images
    test: Images
    # (3, channels) int64 over the training images: the count of pixels, their sum, and the sum
    # of their squares. These add up over sites.
    moments: np.ndarray


def normalisation(moments: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, on the scale of 0 to 255."""
    count, total, squares = moments.astype(np.float64)
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 1.0))
    return tuple(mean.tolist()), tuple(std.tolist())
