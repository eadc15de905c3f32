"""All that is random in a client's steps, drawn many steps ahead.

A step is then a function of one integer tensor, which a GPU can replay.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.augment import draw_moves
from fedquad_flwr.data.labels import label_sets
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

    @staticmethod
    def rows(passes: int) -> list[int]:
        """How many rows of the packed tensor each field takes, in order."""
        return [1, 2, 3, passes, passes, 2 * passes]

    @classmethod
    def unpack(cls, packed: Tensor, passes: int) -> "PlannedBatch":
        labels, valid, partners, positions, images, moves = packed.split(cls.rows(passes))
        return cls(labels[0], valid, partners, positions, images, moves.unflatten(0, (2, passes)))


def passes_per_step(cfg: Config, partners: int) -> int:
    """The `offline` sampler gives each of an anchor's partners a pass through the network."""
    return 1 + partners * (cfg.method["sampler"] == "offline")


class Plan:
    """`partners` is how many the terms want beside each anchor."""

    def __init__(
        self,
        cfg: Config,
        store: ImageStore,
        index: np.ndarray,
        partners: int,
        rng: Callable[[str], np.random.Generator],
    ) -> None:
        self.local, self.store, self.index, self.partners = cfg.local, store, index, partners
        self.labels, self.rng = label_sets(store.labels[index]), rng
        self.passes = passes_per_step(cfg, partners)
        self.full_quadruplets = 0  # anchors so far that have all three partners

    def __iter__(self) -> Iterator[Tensor]:
        """Each step's packed `PlannedBatch`, where the store wants its indices."""
        local, rng = self.local, self.rng
        # Batches have a stream of their own, so that every method sees the same ones.
        batch_rng, partner_rng = rng("batches"), rng("partners")
        pairs, at_once = local.batching == "pairs", max(1, AHEAD // len(self.index))
        move_rng = None if local.augment == "none" else rng("augment")
        for first in range(0, local.epochs, at_once):
            batches = [
                batch
                for _ in range(min(at_once, local.epochs - first))
                for batch in epoch_batches(self.labels, local.batch_size, pairs, batch_rng)
            ]
            packed = self.store.place(self._pack(batches, partner_rng, move_rng))
            for start, stop in pairwise(accumulate(map(len, batches), initial=0)):
                yield packed[:, start:stop]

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
