"""All that is random in a client's steps, drawn many steps ahead.

A step is then a function of one integer tensor, which a GPU can replay.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.augment import draw_moves
from fedquad_flwr.objectives.sampling import Pool, epoch_batches
from fedquad_flwr.training.store import ImageStore

AHEAD = 4096  # images: enough that NumPy's cost for each call vanishes


class Batch(NamedTuple):
    """A column for each anchor. The last three have a row for each pass through the network."""

    labels: Tensor
    valid: Tensor  # (2, N), as in `Quadruplets`
    partners: Tensor  # (3, N), within the batch
    positions: Tensor  # among the client's images
    images: Tensor  # the same in the store
    moves: Tensor  # for `augment`

    @classmethod
    def unpack(cls, packed: Tensor) -> "Batch":
        passes = (len(packed) - 6) // 4
        labels, *rest, moves = packed.split([1, 2, 3, passes, passes, 2 * passes])
        return cls(labels[0], *rest, moves.unflatten(0, (2, passes)).transpose(0, 1))  # type: ignore[call-arg]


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
        self.labels, self.rng = store.labels[index], rng
        self.passes = passes_per_step(cfg, partners)
        self.full_quadruplets = 0  # anchors so far that have all three partners

    def __iter__(self) -> Iterator[Tensor]:
        """Each step's packed `Batch`, where the store wants its indices."""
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
        packed = np.zeros((6 + 4 * self.passes, len(anchors)), np.int64)
        labels, valid, partners = packed[0], packed[1:3], packed[3:6]
        positions, images = packed[6 : 6 + 2 * self.passes].reshape(2, self.passes, -1)
        labels[:], positions[0] = self.labels[anchors], anchors
        if self.passes > 1:
            drawn, valid[:] = Pool(self.labels).draw(anchors, partner_rng, sizes)
            positions[1:] = drawn[: self.partners]
        elif self.partners:
            drawn, valid[:] = Pool(labels, sizes).draw(np.arange(len(anchors)), partner_rng, sizes)
            partners[:] = drawn - np.repeat(np.cumsum(sizes) - sizes, sizes)
        images[:] = self.index[positions]
        if move_rng:
            side, crop = self.store.pixels.shape[1], self.local.augment == "flip_crop"
            moves = draw_moves(positions.size, side, crop, move_rng)
            packed[6 + 2 * self.passes :] = moves.reshape(-1, len(anchors))
        self.full_quadruplets += int(valid[1].sum())
        return packed
