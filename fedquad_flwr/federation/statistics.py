"""Statistics by class, and the rule on which of them may leave a site."""

import torch
from torch import Tensor

from fedquad_flwr.tensors import Tensors, nest, under

SITE_MIN_CLASS_COUNT = 5  # at a real site, whatever the server asks


def release(rows: Tensors, labels: Tensor, classes: int, min_count: int) -> Tensors:
    """Sum a row for each image by class. The sums and counts are per image, so they average.

    Every statistic of a class's features leaves through here. A class with fewer than
    `min_count` images is zeros, as if the client had none.
    """
    if not rows:
        return {}
    counts = labels.bincount(minlength=classes)[:, None]
    class_sums = {
        name: each.new_zeros(classes, each.shape[1]).index_add_(0, labels, each)
        for name, each in rows.items()
    }
    return {
        name: torch.where(counts >= min_count, sums, 0) / len(labels)
        for name, sums in (nest("class_sums", class_sums) | {"class_counts": counts}).items()
    }


def class_means(mean: Tensors) -> Tensors:
    """From the average of what clients released. A class that nobody released is NaN."""
    return {name: sums / mean["class_counts"] for name, sums in under("class_sums", mean).items()}
