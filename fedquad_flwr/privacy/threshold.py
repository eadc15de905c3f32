"""The small-class threshold: a class with too few images at a client is left out of its sums."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.labels import NO_LABEL, without_small_classes
from fedquad_flwr.data.splits.calibration_images import Holder


class Threshold(NamedTuple):
    least: int  # the images that a class must have to be in the client's sums
    to_train: int = 0  # and to be trained on
    # For each class, the images in this sum that stay hidden from any one site. If they reach
    # either threshold, the client's own may be fewer. See privacy/cover.py.
    hidden: np.ndarray | None = None
    # For a real site's share of any noise: the sites in this sum, the images of them all, and a
    # lasting secret of its own.
    sites: int = 0
    pooled: int = 0
    secret: bytes | None = None

    def shares(self, labels: Tensor, classes: int) -> Tensor:
        """A column with each image's weight in its client's means: 0 if its class is small."""
        # Cover counts the images that have a label, so it hides none of those that lack it.
        needed, known = self._needed(self.least, classes), labels.cpu().numpy()
        if known.ndim == 1:  # in whitening, unlabelled images count as a class without cover
            needed, known = (
                np.append(needed, self.least),
                np.where(known == NO_LABEL, classes, known),
            )
        kept = without_small_classes(known, needed, rest=self.least)
        return torch.from_numpy(kept).to(labels.device)[:, None] / len(labels)

    def trainable(self, labels: np.ndarray, classes: int) -> np.ndarray:
        """The mask of the images that may be trained on."""
        return without_small_classes(labels, self._needed(self.to_train, classes), rest=0)

    def holder(self, dataset: Dataset) -> Holder:
        """Chooses those of a site's held-out images that may be counted."""
        return Holder.of_all(dataset, self.least)

    def _needed(self, least: int, classes: int) -> np.ndarray:
        covered = np.zeros(classes, bool) if self.hidden is None else self.hidden >= least
        return np.where(covered, 0, least)
