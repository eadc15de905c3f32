"""Questions about an array of labels, whether an image has one label or several.

With one label an image, the array has the shape (N,) and holds indices of classes. With several,
it has the shape (N, classes) and holds PRESENT, ABSENT or UNKNOWN.
"""

import numpy as np

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
NO_LABEL = -1  # stands for an unlabelled image's class within a client. No data set holds it


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    """How many images have each class."""
    if labels.ndim == 1:
        return np.bincount(labels, minlength=classes)
    return np.count_nonzero(labels == PRESENT, axis=0)


def with_any(labels: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The mask of the images that have any of the classes in the mask `chosen`."""
    return chosen[labels] if labels.ndim == 1 else (labels[:, chosen] == PRESENT).any(1)


def without_small_classes(labels: np.ndarray, least: np.ndarray | int, rest: int) -> np.ndarray:
    """The mask of the images to keep, so that each class has none of them or at least `least`.

    `least` is one number, or one for each class. With several labels, those who lack a label or
    don't know it count as classes too, since their sum follows from the others, and must be at
    least `rest`. Leaving an image out can make another of its classes small.
    """
    if labels.ndim == 1:
        return (np.bincount(labels, minlength=np.size(least)) >= least)[labels]
    kept = np.ones(len(labels), bool)
    while True:
        before = kept.sum()
        for value, fewest in ((PRESENT, least), (ABSENT, rest), (UNKNOWN, rest)):
            members = labels == value
            kept &= ~members[:, members[kept].sum(0) < fewest].any(1)
        if kept.sum() == before:
            return kept


def renumbered(labels: np.ndarray, places: np.ndarray, classes: int, others: int) -> np.ndarray:
    """With class i at `places[i]` among `classes`. Several labels get `others` in new columns."""
    if labels.ndim == 1:
        return places[labels]
    wider = np.full((len(labels), classes), others, labels.dtype)
    wider[:, places] = labels
    return wider


def label_sets(labels: np.ndarray) -> np.ndarray:
    """A number for each image, which is the same for images that have just the same labels."""
    if labels.ndim == 1:
        return labels
    return np.unique(np.packbits(labels == PRESENT, axis=1), axis=0, return_inverse=True)[1]


def strata(labels: np.ndarray) -> np.ndarray:
    """One class for each image, to split by: its rarest label, or one more class if it has none."""
    if labels.ndim == 1:
        return labels
    order = np.argsort(class_counts(labels, labels.shape[1]), kind="stable")
    present = labels[:, order] == PRESENT
    return np.where(present.any(1), order[present.argmax(1)], len(order))
