"""Which of a listing's images are for training, for testing and for validation."""

from collections.abc import Callable

import numpy as np

from fedquad_flwr.data.dataset import encoded, rows_by_value, some
from fedquad_flwr.data.labels import class_counts, with_any
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.splits.copies import connected
from fedquad_flwr.data.splits.history import Role, by_group
from fedquad_flwr.data.splits.holdout import hold_out
from fedquad_flwr.seeds import generator

PLACEHOLDER = 8  # a picture in more groups than this, such as a blank slice, doesn't tie them


def rows_by_site(listing: Listing) -> dict[str, np.ndarray]:
    """In the order of the sites' names. Data without sites has one, named ""."""
    names, sites = encoded(listing.sites or [""] * len(listing.labels))
    return dict(zip(names, rows_by_value(sites, len(names)), strict=True))


def assign_splits(
    listing: Listing,
    fraction: float,
    copies: np.ndarray | None = None,
    roles: np.ndarray | None = None,
    by_hash: Callable[[float], np.ndarray] | None = None,
) -> tuple[dict[str, np.ndarray], np.ndarray | None, list[str]]:
    """A mask for "train", "test" and, if there is one, "val"; each row's group; and notes.

    `copies` gives for each row the first that holds its picture. Each site is split as if it were
    alone, and with a fixed seed: every run then has the same test set, and a deployment the same
    as its simulation. `roles` are those that the images had for the model of `model.init`. If
    `by_hash` is given, its mask for the `fraction` alone says which are drawn for testing.
    """
    splits = np.array(listing.splits)
    train, val, test = splits == "train", splits == "val", splits == "test"
    classes, labels = listing.numbered()
    given = groups = encoded(listing.groups)[1] if listing.groups else None
    repeats = 0 if copies is None else np.count_nonzero(copies != np.arange(len(copies)))
    if copies is not None and repeats:
        groups = copies if given is None else _merged_groups(given, copies)
        groups = np.unique(groups, return_inverse=True)[1]
    by_site, sites = rows_by_site(listing), np.zeros(len(splits), np.int64)
    names = list(by_site)
    roles = np.zeros(len(splits), np.uint8) if roles is None else roles
    tied = roles if groups is None else by_group(roles, groups)[groups]  # across sites too

    # The rows of sites without a test split: we draw one, or their val split serves as one.
    drawn, by_val = np.zeros(len(splits), bool), np.zeros(len(splits), bool)
    for site, (name, rows) in enumerate(by_site.items()):
        sites[rows] = site
        if test[rows].any() or name in listing.untested:
            continue
        if val[rows].any():
            by_val[rows] = val[rows]
        elif by_hash:
            test[rows], drawn[rows] = by_hash(fraction)[rows], True
        else:
            own = None if groups is None else groups[rows]
            rng = generator(0, "test split")
            test[rows] = hold_out(labels[rows], own, fraction, rng, tied[rows], Role.TESTED)
            drawn[rows] = True
    test |= by_val
    if groups is not None and not by_hash:
        # A group that spans sites goes where the user put it, or else where its first site did.
        order = np.lexsort((sites, val & ~by_val, drawn))
        first = order[np.unique(groups[order], return_index=True)[1]]
        test[drawn] = (test | val)[first[groups[drawn]]]
    train &= ~test
    val &= ~by_val

    notes = []
    if copies is not None and repeats:
        together = "" if by_hash else ": a held-out split keeps them together"
        notes.append(f"{repeats:,} images are copies of others{together}")
        if (seen := test & np.isin(copies, copies[train])).any():
            test &= ~seen
            notes.append(f"{seen.sum():,} test images are left out: copies of training images")
        if (seen := val & np.isin(copies, copies[train | test])).any():
            val &= ~seen
            notes.append(
                f"{seen.sum():,} val images are left out: copies of images in other splits"
            )
    if (seen := (test | val) & (roles == Role.TRAINED)).any():
        test, val = test & ~seen, val & ~seen
        notes.append(f"{seen.sum():,} test or val images are left out: model.init trained on them")
    # The val split adds no class to the model, and no client.
    trained, tested = (class_counts(labels[each], len(classes)) > 0 for each in (train, test))
    val &= ~with_any(labels, ~(trained | tested)) & np.isin(sites, sites[train | test])

    def at(mask: np.ndarray) -> str:
        return f" at {some([names[i] for i in np.unique(sites[mask])])}" if listing.sites else ""

    if (held := drawn & test).any():
        notes.append(f"No test split is given{at(held)}: {held.sum():,} images are held out")
    if by_val.any():
        notes.append(f"No test split is given{at(by_val)}: the val split serves as one")
    if val.any():
        notes.append(f"The {val.sum():,} images of the val split{at(val)} serve for validation")
    if train.any() and len(unseen := np.flatnonzero(tested & ~trained)):
        notes.append(f"Warning: only the test split has {some([classes[i] for i in unseen])}")
    for name, held in (("test", test), ("val", val)):
        if given is not None and (both := len(np.intersect1d(given[train], given[held]))):
            notes.append(f"Warning: the given split has {both:,} groups in both train and {name}")
    return {"train": train, "test": test} | ({"val": val} if val.any() else {}), groups, notes


def _merged_groups(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The groups, with those that share a picture made one."""
    picture, group = np.unique(np.stack([copies, groups]), axis=1)
    ties = np.bincount(picture)[picture] <= PLACEHOLDER
    return connected(groups[picture[ties]], group[ties], groups.max() + 1)[groups]
