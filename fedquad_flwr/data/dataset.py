"""A decoded data set, as it lies in the cache."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedquad_flwr.data.labels import ABSENT, renumbered
from fedquad_flwr.errors import FedQuadError


@dataclass(frozen=True)
class Images:
    """One split."""

    pixels: np.ndarray  # (N, height, width, channels) uint8, mapped from the cache
    labels: np.ndarray  # (N,) int64 indices into Dataset.classes, or several: see `data.labels`
    sites: np.ndarray | None = None  # (N,) int64, indices into Dataset.sites
    groups: np.ndarray | None = None  # (N,) int64, shared by copies too; never cut by a split
    roles: np.ndarray | None = None  # (N,) what each was to an earlier model: see splits/history.py

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Unlabelled:
    """Images without a label. Only training reads them, as the rows after those of `train`."""

    pixels: np.ndarray
    sites: np.ndarray  # (N,), indices into Dataset.sites, or 0 if it has none
    ties: np.ndarray  # (N, 2): images that share a number are copies, or of one group
    train_ties: np.ndarray  # the same for the labelled training images

    def usable(self, held_out: np.ndarray) -> np.ndarray:
        """The mask of those that are tied to no training image in the mask `held_out`."""
        return np.isin(self.ties, self.train_ties[held_out]).sum(1) == 0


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
    val: Images | None = None  # a given validation split that isn't serving as the test split
    # The stored values that became black and white. Empty if all images are 8-bit, and None
    # under data.rules=1, which scales by the sample type.
    range: tuple[float, ...] | None = ()
    # The classes of `data.unseen_classes`, which are not among `classes`, and their test images.
    unseen_classes: tuple[str, ...] = ()
    unseen: Images | None = None  # its labels index classes + unseen_classes
    unnamed: int = ABSENT  # with several labels, the value of any that isn't in `classes`
    unlabelled: Unlabelled | None = None  # read only under `data.unlabelled`

    @property
    def target(self) -> str:
        """Whether an image has "one" label or "several"."""
        return "one" if self.train.labels.ndim == 1 else "several"

    def relabelled(self, classes: Sequence[str]) -> "Dataset":
        """The same images, with labels that index `classes`. They are matched by name."""
        new = positions(self.classes, classes)

        def moved(own: Images) -> Images:
            return replace(own, labels=renumbered(own.labels, new, len(classes), self.unnamed))

        train, test, val = moved(self.train), moved(self.test), self.val and moved(self.val)
        return replace(self, classes=tuple(classes), train=train, test=test, val=val)


def canonical(name: str) -> str:
    """One spelling of a name: macOS stores an accent apart from its letter, and Linux doesn't."""
    return unicodedata.normalize("NFC", name)


def sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names, in one order on every machine, with "2" before "10"."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split("([0-9]{1,30})", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return tuple(sorted({canonical(name) for name in set(names)}, key=key))


def positions(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Where each of `names` stands in `known`."""
    place = {canonical(name): i for i, name in enumerate(known)}
    found = {name: place.get(canonical(name)) for name in set(names)}
    if unknown := sorted_names(name for name, i in found.items() if i is None):
        raise FedQuadError(f"unknown classes {some(unknown)}: the known ones are {some(known)}")
    return np.fromiter((found[name] for name in names), np.int64, len(names))


def encoded(names: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct names, and each row's index into them."""
    distinct = sorted_names(names)
    return distinct, positions(names, distinct)


def rows_by_value(values: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of 0 to count - 1, the sorted rows of `values` that hold it."""
    order = np.argsort(values, kind="stable").astype(np.int64, copy=False)
    edges = np.searchsorted(values[order], np.arange(count + 1)).tolist()
    return [order[edges[value] : edges[value + 1]] for value in range(count)]


def some(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def spread(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and standard deviation, on the scale of 0 to 255."""
    count, total, squares = moments.astype(np.float64)
    mean = total / count
    return mean, np.sqrt(np.maximum(squares / count - mean**2, 0.0))


def normalisation(moments: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """`spread`, with a deviation that is safe to divide by."""
    mean, std = spread(moments)
    return tuple(mean.tolist()), tuple(np.maximum(std, 1.0).tolist())
