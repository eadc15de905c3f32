"""A data set in words, for `fedquad check`."""

from collections.abc import Iterator

import numpy as np

from fedquad_flwr.data.dataset import Dataset, some, spread
from fedquad_flwr.data.labels import PRESENT, class_counts


def describe(dataset: Dataset, least: int) -> Iterator[str]:
    """Its lines. Classes with fewer than `least` training images are pointed out."""
    train, test = dataset.train, dataset.test
    _, size, _, channels = train.pixels.shape
    yield f"Images:  {len(train):,} for training, {len(test):,} for testing"
    if dataset.unlabelled:
        yield f"Also:    {len(dataset.unlabelled.pixels):,} unlabelled, for training"
    if dataset.val:
        yield f"Val:     {len(dataset.val):,} for validation and calibration"
    if dataset.unseen:
        yield f"Unseen:  {len(dataset.unseen):,} for retrieval, of {some(dataset.unseen_classes)}"
    yield f"Shape:   data.size={size} data.channels={channels}"
    if dataset.range:
        yield "Range:   data.range=[{:.10g},{:.10g}] is black to white".format(*dataset.range)
    if len(train):
        mean, std = (" ".join(f"{x:.1f}" for x in each) for each in spread(dataset.moments))
        yield f"Pixels:  mean {mean}, deviation {std} (0 to 255)"
    yield f"Cache:   {dataset.folder}"
    if dataset.target == "several":
        each = np.count_nonzero(train.labels == PRESENT, axis=1)
        none, more = np.count_nonzero(each == 0), np.count_nonzero(each > 1)
        yield f"Labels:  several an image; {none:,} training images have none, {more:,} two or more"
    kind = "class" if dataset.target == "one" else "label"
    yield from _table(kind, dataset.classes, train.labels, test.labels)
    if train.sites is not None and test.sites is not None:
        yield from _table("site", dataset.sites, train.sites, test.sites)

    for i, site in enumerate(dataset.sites or [""]):
        labels = train.labels[train.sites == i] if site else train.labels
        counts = class_counts(labels, len(dataset.classes))
        if few := [dataset.classes[c] for c in np.flatnonzero((counts > 0) & (counts < least))]:
            where = f" at {site!r}" if site else ""
            yield f"\nUnder {least} training images{where}: {some(few, len(few))}"


def _table(kind: str, names: tuple[str, ...], train: np.ndarray, test: np.ndarray) -> Iterator[str]:
    """Names come last, because a name's width on screen depends on its script."""
    yield f"\n{'train':>9} {'test':>9}  {kind}"
    counts = [class_counts(each, len(names)).tolist() for each in (train, test)]
    for name, in_train, in_test in zip(names, *counts, strict=True):
        yield f"{in_train:>9,} {in_test:>9,}  {name if name.isprintable() else repr(name)}"
