"""The small-class threshold: a class with too few images at a client is left out of its sums."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.labels import without_small_classes
from fedquad_flwr.data.splits.calibration_images import Holder


class Threshold(NamedTuple):
    least: int  # the images that a class must have

    def shares(self, labels: Tensor, classes: int) -> Tensor:
        """A column with each image's weight in its client's means: 0 if its class is small."""
        kept = torch.from_numpy(without_small_classes(labels.cpu().numpy(), self.least))
        return kept.to(labels.device)[:, None] / len(labels)

    def holder(self, dataset: Dataset) -> Holder:
        """Chooses those of a site's held-out images that may be counted."""
        return Holder.of_all(dataset, self.least)
