"""What a head's logits mean: one class of many, or any number of labels.

`labels` are as `data/labels.py` describes them, and `logits` have a column for each class.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedquad_flwr.data.labels import ABSENT, PRESENT, UNKNOWN

MOST_IN_MATRIX = 1000  # classes; a whole confusion matrix of 10,000 would take 800 MB


class Target(Protocol):
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean over a batch."""

    def predict(self, logits: Tensor) -> Tensor:
        """In the form of labels."""

    def probabilities(self, logits: Tensor) -> Tensor: ...

    def bent(self, logits: Tensor, power: float) -> Tensor:
        """With the margin of each decision raised to `power`, which changes no prediction."""

    def right(self, predicted: Tensor, labels: Tensor) -> Tensor:
        """The mask of the images that are predicted without a mistake."""

    def decisions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the right answer of each choice that is made among rivals."""

    def confusion_shape(self, classes: int) -> tuple[int, int]: ...

    def confusion(self, labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
        """Counts of images. Unless they are a square, the columns are right and wrong."""

    def sum_rows(self, classes: int) -> int:
        """How many rows `sums` gives."""

    def sums(self, rows: Tensor, labels: Tensor, classes: int) -> Tensor:
        """The images' `rows`, added up over each set of images that a solved head tells apart."""


class OneLabel(Target):
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def bent(self, logits: Tensor, power: float) -> Tensor:
        return -(logits.amax(1, keepdim=True) - logits).pow(power)

    def right(self, predicted: Tensor, labels: Tensor) -> Tensor:
        return predicted == labels

    def decisions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return logits, labels

    def confusion_shape(self, classes: int) -> tuple[int, int]:
        return classes, classes if classes <= MOST_IN_MATRIX else 2

    def confusion(self, labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
        """A row for each true class."""
        _, columns = self.confusion_shape(classes)
        cells = labels * columns + (predicted if columns == classes else predicted != labels)
        return cells.bincount(minlength=classes * columns).view(classes, columns)

    def sum_rows(self, classes: int) -> int:
        return classes

    def sums(self, rows: Tensor, labels: Tensor, classes: int) -> Tensor:
        zeros = rows.new_zeros(classes, rows.shape[1])
        if rows.is_cuda:  # where index_add_ adds in any order, as index_put_ does on the CPU
            return zeros.index_put_((labels,), rows, accumulate=True)
        return zeros.index_add_(0, labels, rows)


class SeveralLabels(Target):
    """Each logit is the log-odds of its label. A label that is UNKNOWN counts nowhere."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over an image's labels, so that each is learned as fast however many there are."""
        present, known = (each.to(logits.dtype) for each in (labels == PRESENT, labels != UNKNOWN))
        total = binary_cross_entropy_with_logits(logits, present, known, reduction="sum")
        return total / len(labels)

    def predict(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def bent(self, logits: Tensor, power: float) -> Tensor:
        return logits.sign() * logits.abs().pow(power)

    def right(self, predicted: Tensor, labels: Tensor) -> Tensor:
        return ((predicted == labels) | (labels == UNKNOWN)).all(1)

    def decisions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        known = labels != UNKNOWN
        return torch.nn.functional.pad(logits[known][:, None], (1, 0)), labels[known].long()

    def confusion_shape(self, classes: int) -> tuple[int, int]:
        return 1, 2

    def confusion(self, labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
        return (~self.right(predicted, labels)).long().bincount(minlength=2)[None]

    def sum_rows(self, classes: int) -> int:
        return 2 * classes + 1

    def sums(self, rows: Tensor, labels: Tensor, classes: int) -> Tensor:
        """Over those that have each label, over those that lack each, and over all."""
        everyone = torch.ones_like(labels[:, :1], dtype=torch.bool)
        return torch.cat([labels == PRESENT, labels == ABSENT, everyone], 1).T.to(rows.dtype) @ rows


TARGETS: dict[str, Target] = {"one": OneLabel(), "several": SeveralLabels()}  # by `spec.target`


def target_of(labels: Tensor) -> Target:
    return TARGETS["one" if labels.ndim == 1 else "several"]
