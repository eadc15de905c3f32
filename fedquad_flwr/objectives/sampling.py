"""Which images make a batch, and which make a quadruplet."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Partners(NamedTuple):
    """For each anchor, positions in the pool. A partner that doesn't exist is the anchor."""

    positions: np.ndarray  # (3, anchors): the positive and the two negatives
    valid: np.ndarray  # (2, anchors): has a positive and a first negative; has a second too


class PartnerSampler:
    """Draws partners from a pool of images: a batch, or all that a client holds.

    With `batches`, the labels are those of batches of these sizes, and each is a pool of its own.
    """

    def __init__(self, labels: np.ndarray, batches: list[int] | None = None) -> None:
        batch = np.repeat(np.arange(len(batches or [0])), batches or len(labels))
        self.members = np.lexsort((labels, batch))
        ordered, first = labels[self.members], np.ones(len(labels), bool)
        first[1:] = (ordered[1:] != ordered[:-1]) | (batch[1:] != batch[:-1])
        self.starts = np.flatnonzero(first)  # of each kind: a class within a batch
        self.kind, place = np.empty((2, len(labels)), np.int64)
        self.kind[self.members], place[self.members] = first.cumsum() - 1, np.arange(len(labels))
        self.sizes = np.bincount(self.kind)
        self.rank = place - self.starts[self.kind]  # within its kind
        classes = np.bincount(batch[self.starts])
        self.classes, self.first_kind = classes[batch], (classes.cumsum() - classes)[batch]

    def draw(
        self, anchors: np.ndarray, rng: np.random.Generator, steps: list[int] | None = None
    ) -> Partners:
        """Another image of the anchor's class, and one each from two further classes.

        The classes are uniform over those in the pool, and the images uniform in their class.
        With `steps`, the draw is that of one call for each run of so many anchors.
        """
        classes, offset = self.classes[anchors], self.first_kind[anchors]
        own = self.kind[anchors] - offset
        chance = np.concatenate([rng.random((5, count)) for count in steps or [len(anchors)]], 1)
        # Counting on from the anchor's class, round the circle, never lands on it.
        first = 1 + (chance[0] * (classes - 1)).astype(int)
        second = 1 + (chance[1] * (classes - 2)).astype(int)
        second += second >= first
        kinds = np.array([own, own + first, own + second]) % classes + offset
        sizes = self.sizes[kinds]
        ranks = (chance[2:] * sizes).astype(int)
        ranks[0] = (self.rank[anchors] + 1 + (chance[2] * (sizes[0] - 1)).astype(int)) % sizes[0]
        index = self.members[self.starts[kinds] + ranks]
        has_negative = np.array([classes > 1, classes > 2])
        index[1:] = np.where(has_negative, index[1:], anchors)
        return Partners(index, has_negative & (sizes[0] > 1))


def epoch_batches(
    labels: np.ndarray, batch_size: int, pairs: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """Every position once. A last batch of one joins the batch before it."""
    if len(labels) <= batch_size + 1:
        return [np.arange(len(labels))]
    order = rng.permutation(len(labels))
    if pairs:
        order = _in_pairs(order, labels, rng)
    bounds = [*range(0, len(order) - 1, batch_size), len(order)]
    return [order[start:stop] for start, stop in pairwise(bounds)]


def _in_pairs(order: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffled pairs of one class each. The odd images of the classes pair with each other."""
    pool = PartnerSampler(labels[order])
    odd = (pool.rank == pool.sizes[pool.kind] - 1) & (pool.rank % 2 == 0)
    paired = order[np.concatenate([pool.members[~odd[pool.members]], np.flatnonzero(odd)])]
    even = len(paired) - len(paired) % 2
    pairs = paired[:even].reshape(-1, 2)
    return np.concatenate([pairs[rng.permutation(len(pairs))].ravel(), paired[even:]])
