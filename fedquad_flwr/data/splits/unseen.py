"""`data.unseen_classes`: classes that are kept out of training, for the retrieval scores."""

from collections.abc import Sequence

import numpy as np

from fedquad_flwr.data.dataset import encoded
from fedquad_flwr.errors import FedQuadError


def unseen_rows(labels: Sequence[str], share: float) -> np.ndarray:
    """The mask of the images of the last classes by name, as CUB-200 and Cars-196 are split."""
    if not share:
        return np.zeros(len(labels), bool)
    classes, numbers = encoded(labels)
    unseen = int(share * len(classes) + 0.5)
    if min(unseen, len(classes) - unseen) < 2:
        raise FedQuadError(
            f"data.unseen_classes={share} keeps {unseen} of {len(classes)} classes out of "
            "training, and training and retrieval each need two classes or more"
        )
    return numbers >= len(classes) - unseen


def set_apart(masks: dict[str, np.ndarray], unseen: np.ndarray) -> dict[str, np.ndarray]:
    """The splits without the `unseen` images. Those for testing become a split of their own."""
    if not unseen.any():
        return masks
    if not (tested := masks["test"] & unseen).any():
        raise FedQuadError("data.unseen_classes: the last classes by name have no test images")
    return {split: mask & ~unseen for split, mask in masks.items()} | {"unseen": tested}
