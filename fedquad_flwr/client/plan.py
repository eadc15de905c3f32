"""All that is random in a client's steps, drawn many steps ahead.

A step is then a function of one integer tensor, which a GPU can replay.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice, pairwise, repeat
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.augment import draw_moves
from fedquad_flwr.data.distort import DISTORTIONS, DRAWS, LEVELS
from fedquad_flwr.data.labels import label_sets
from fedquad_flwr.methods import Term, View
from fedquad_flwr.objectives.sampling import PartnerSampler, epoch_batches

AHEAD = 4096  # images: enough that NumPy's cost for each call vanishes


class PlannedBatch(NamedTuple):
    """A step's integers, with a column for each of N anchors. They are rows of one tensor."""

    labels: Tensor  # (N,)
    valid: Tensor  # (2, N), as in `Quadruplets`
    partners: Tensor  # (3, N), within the batch
    positions: Tensor  # (passes, N), among the client's images
    images: Tensor  # (passes, N), the same images in the store
    moves: Tensor  # (2, passes, N), down and across, for `augment`
    draws: Tensor  # (passes + views, DRAWS, N), or empty if the moves say it all

    @staticmethod
    def rows(passes: int) -> list[int]:
        """How many rows of the packed tensor each field takes, in order. `draws` has the rest."""
        return [1, 2, 3, passes, passes, 2 * passes]

    @classmethod
    def unpack(cls, packed: Tensor, passes: int) -> "PlannedBatch":
        rows = cls.rows(passes)
        labels, valid, partners, positions, images, moves = packed[: sum(rows)].split(rows)
        draws = packed[sum(rows) :].unflatten(0, (-1, DRAWS))
        moves = moves.unflatten(0, (2, passes))
        return cls(labels[0], valid, partners, positions, images, moves, draws)


def views_of(terms: list[Term]) -> dict[str, View]:
    return {name: view for term in terms for name, view in term.views.items()}


def passes_per_step(cfg: Config, partners: int) -> int:
    """The `offline` sampler gives each of an anchor's partners a pass through the network."""
    return 1 + partners * (cfg.method["sampler"] == "offline")


class Plan:
    """The steps of one visit, with the partners and views that the `terms` want.

    Each epoch has all the images but the last `guessed`. Those are dealt out over the epochs.
    """

    def __init__(
        self,
        cfg: Config,
        store: ImageStore,
        index: np.ndarray,
        labels: np.ndarray,
        guessed: int,
        terms: list[Term],
        rng: Callable[[str], np.random.Generator],
    ) -> None:
        self.local, self.store, self.index = cfg.local, store, index
        self.partners, self.views = max(term.partners for term in terms), views_of(terms)
        self.labels, self.rng = label_sets(labels), rng
        self.known = len(index) - guessed
        self.anchors = cfg.local.epochs * self.known + guessed
        self.passes = passes_per_step(cfg, self.partners)
        self.full_quadruplets = 0  # anchors so far that have all three partners

    def __iter__(self) -> Iterator[Tensor]:
        """Each step's packed `PlannedBatch`, where the store wants its indices."""
        local, rng = self.local, self.rng
        # Batches have a stream of their own, so that every method sees the same ones.
        batch_rng, partner_rng = rng("batches"), rng("partners")
        pairs, at_once = local.batching == "pairs", max(1, AHEAD // len(self.index))
        move_rng = None if local.augment == "none" else rng("augment")
        draw_rng = rng("views") if self.views or local.augment in DISTORTIONS else None
        epochs = self._epochs()
        while some := list(islice(epochs, at_once)):
            batches = [
                images[batch]
                for images in some
                for batch in epoch_batches(self.labels[images], local.batch_size, pairs, batch_rng)
            ]
            rows = self._pack(batches, partner_rng, move_rng)
            if draw_rng:
                rows = np.concatenate([rows, *self._draws(rows.shape[1], draw_rng)])
            packed = self.store.place(rows)
            for start, stop in pairwise(accumulate(map(len, batches), initial=0)):
                yield packed[:, start:stop]

    def _epochs(self) -> Iterator[np.ndarray]:
        """The positions of each epoch's images."""
        known, guessed = np.split(np.arange(len(self.index)), [self.known])
        if not len(guessed):
            return repeat(known, self.local.epochs)
        guessed = self.rng("guessed").permutation(guessed)
        # Without labelled images, more epochs would only make the batches smaller.
        parts = np.array_split(guessed, self.local.epochs if self.known else 1)
        return (np.append(known, part) for part in parts)

    def _draws(self, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """For each pass, then for each view. A flip or a crop has its moves in the first rows."""
        for augment in [None] * self.passes + [view.augment for view in self.views.values()]:
            draws, kind = rng.integers(LEVELS, size=(DRAWS, count)), augment or self.local.augment
            if kind not in DISTORTIONS:
                draws[:2] = draw_moves(count, self.store.pixels.shape[1], kind == "flip_crop", rng)
            yield draws

    def _pack(
        self,
        batches: list[np.ndarray],
        partner_rng: np.random.Generator,
        move_rng: np.random.Generator | None,
    ) -> np.ndarray:
        anchors, sizes = np.concatenate(batches), [len(batch) for batch in batches]
        *starts, rows = accumulate(PlannedBatch.rows(self.passes))
        packed = np.zeros((rows, len(anchors)), np.int64)
        (labels,), valid, partners, positions, images, moves = np.split(packed, starts)
        labels[:], positions[0] = self.labels[anchors], anchors
        if self.passes > 1:
            drawn, valid[:] = PartnerSampler(self.labels).draw(anchors, partner_rng, sizes)
            positions[1:] = drawn[: self.partners]
        elif self.partners:
            drawn, valid[:] = PartnerSampler(labels, sizes).draw(
                np.arange(len(anchors)), partner_rng, sizes
            )
            partners[:] = drawn - np.repeat(np.cumsum(sizes) - sizes, sizes)
        images[:] = self.index[positions]
        if move_rng:
            side, crop = self.store.pixels.shape[1], self.local.augment == "flip_crop"
            moves[:] = draw_moves(positions.size, side, crop, move_rng).reshape(moves.shape)
        self.full_quadruplets += int(valid[1].sum())
        return packed
