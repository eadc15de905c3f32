"""Choosing the images to hold out."""

import hashlib
from collections.abc import Iterable

import numpy as np

from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.labels import strata
from fedquad_flwr.data.splits.history import Role, by_group


def hold_out(
    labels: np.ndarray,
    groups: np.ndarray | None,
    fraction: float,
    rng: np.random.Generator,
    roles: np.ndarray | None = None,
    at_most: Role = Role.HELD_OUT,
) -> np.ndarray:
    """A mask of about `fraction` of each class, made of whole groups.

    A group counts toward the rarest class in it. A class of two groups or more ends up on both
    sides, and a class of one group is kept for training. Only the order of labels and groups
    matters, not their values.

    With the `roles` that they had for an earlier model, old and new groups each give their own
    share, and the old ones only from those whose role was `at_most` this.
    """
    if fraction <= 0 or not len(labels):
        return np.zeros(len(labels), bool)
    _, label, class_sizes = np.unique(strata(labels), return_inverse=True, return_counts=True)
    group = np.arange(len(label)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(group)
    rarity = class_sizes.argsort(kind="stable").argsort()
    stratum = np.full(len(sizes), len(rarity))
    np.minimum.at(stratum, group, rarity[label])
    role = np.full(len(sizes), Role.NEW) if roles is None else by_group(roles, group)
    stratum = 2 * stratum + (role == Role.NEW)

    order = rng.permutation(len(sizes))
    order = order[stratum[order].argsort(kind="stable")]
    held = np.zeros(len(sizes), bool)
    for members in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
        if len(free := members[role[members] <= at_most]):
            taken = _fill(sizes[free].tolist(), fraction * int(sizes[members].sum()))
            held[free[taken[: len(members) - 1]]] = True  # never all
    return held[group]


def hold_out_by_hash(train: Images, share: float, seed: int) -> np.ndarray:
    """The mask of about this share of the images, in whole groups, for validation.

    No image has a say in where another goes, which differential privacy needs.
    """
    if not share:
        return np.zeros(len(train), bool)
    own = train.pixels if train.groups is None else train.groups
    return below(hashes_of(b"%d %b" % (seed, each.tobytes()) for each in own), share)


def below(hashes: np.ndarray, share: float) -> np.ndarray:
    return hashes < share * 2.0**63


def hashes_of(contents: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.sha256(each).digest()[:8] for each in contents)
    return (np.frombuffer(digests, "<u8") >> np.uint64(1)).astype(np.int64)


def _fill(sizes: list[int], owed: float) -> list[int]:
    """Take in turn each group that brings the total nearer to what is `owed`, and at least one."""
    taken = []
    for i, size in enumerate(sizes):
        if size < 2 * owed:
            taken.append(i)
            owed -= size
    return taken or [sizes.index(min(sizes))]
