"""Which of a listing's images are for training and which for testing."""

import numpy as np

from fedquad_flwr.data.dataset import positions, some, sorted_names
from fedquad_flwr.data.holdout import hold_out
from fedquad_flwr.data.listing import Listing
from fedquad_flwr.seeds import generator


def numbered(names: list[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct names, and each row's index into them."""
    distinct = sorted_names(names)
    return distinct, positions(names, distinct)


def assign_splits(listing: Listing, fraction: float) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Masks of the training and the test images, and notes on what was decided.

    Each site is split as if it were alone, and with a fixed seed: every run then has the same
    test set, and a deployment the same as its simulation.
    """
    splits = np.array(listing.splits)
    train, val, test = splits == "train", splits == "val", splits == "test"
    classes, labels = numbered(listing.labels)
    groups = numbered(listing.groups)[1] if listing.groups else None
    names, sites = numbered(listing.sites or [""] * len(splits))
    rows_by_site = np.split(sites.argsort(kind="stable"), np.bincount(sites).cumsum()[:-1])

    drawn, by_val = np.zeros(len(splits), bool), np.zeros(len(splits), bool)
    for name, rows in zip(names, rows_by_site, strict=True):
        if test[rows].any() or name in listing.untested:
            continue
        if val[rows].any():
            by_val[rows] = val[rows]
        else:
            own = None if groups is None else groups[rows]
            test[rows] = hold_out(labels[rows], own, fraction, generator(0, "test split"))
            drawn[rows] = True
    test |= by_val
    if groups is not None:
        # A group that spans sites goes where the user put it, or else where its first site did.
        order = np.lexsort((sites, val & ~by_val, drawn))
        first = order[np.unique(groups[order], return_index=True)[1]]
        test[drawn] = (test | val)[first[groups[drawn]]]
    train &= ~test

    def at(mask: np.ndarray) -> str:
        return f" at {some([names[i] for i in np.unique(sites[mask])])}" if listing.sites else ""

    notes = []
    if (held := drawn & test).any():
        notes.append(f"No test split is given{at(held)}: {held.sum():,} images are held out")
    if by_val.any():
        notes.append(f"No test split is given{at(by_val)}: the val split serves as one")
    if (unused := val & ~by_val).any():
        notes.append(f"The {unused.sum():,} images of the val split{at(unused)} are not used")
    if train.any() and len(unseen := np.setdiff1d(labels[test], labels[train])):
        notes.append(f"Warning: only the test split has {some([classes[i] for i in unseen])}")
    if groups is not None and len(both := np.intersect1d(groups[train], groups[test])):
        notes.append(f"Warning: the given split has {len(both):,} groups in both train and test")
    return train, test, notes
