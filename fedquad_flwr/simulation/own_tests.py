"""A virtual client's own test images, which have the class mix of its training images."""

from typing import NamedTuple

import numpy as np

from fedquad_flwr.data.dataset import Images, rows_by_value
from fedquad_flwr.data.labels import strata
from fedquad_flwr.data.splits.distortion import photographed
from fedquad_flwr.data.splits.partition import Split
from fedquad_flwr.seeds import generator

IMAGES = 100  # for each client. Dealing the test set out would leave 2000 clients five each.


class OwnTest(NamedTuple):
    rows: np.ndarray  # of the data's test images
    weights: np.ndarray  # within a class, they add up to the client's training images of it
    images: Images  # those rows, as the client's camera shows them

    def accuracy(self, right: np.ndarray) -> float:
        """In percent, from whether a model gets each of `images` right."""
        return float(100 * self.weights[right].sum() / self.weights.sum())


class OwnTests:
    """They follow from the split and the seed, so every method meets the same ones."""

    def __init__(self, split: Split, seed: int) -> None:
        self.split, self.seed, self.test = split, seed, split.source.test
        train = split.source.train  # whose labels are the true ones
        classes = strata(np.concatenate([train.labels, self.test.labels]))
        self.train_classes = classes[: len(train)]
        self.by_class = rows_by_value(classes[len(train) :], int(classes.max()) + 1)
        self.cameras = None
        if split.distortion.feature_skew:
            self.cameras = split.distortion.cameras(split.client_count, train.pixels.shape[-1])

    def of(self, client: int) -> OwnTest | None:
        """None if it has no test images. A site has those that came with its data."""
        rng = generator(self.seed, "own test images", client=client)
        if self.split.by_site:
            rows = np.flatnonzero(self.test.sites == client)
            weights = np.ones(len(rows))
        else:
            rows, weights = self._drawn(client, rng)
        if not len(rows):
            return None
        pixels = self.test.pixels[rows]
        if self.cameras is not None:
            pixels = photographed(pixels, self.cameras[[client]], rng)
        return OwnTest(rows, weights, Images(pixels, self.test.labels[rows]))

    def _drawn(self, client: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Each class gets its share of the images, rounded up. The weights undo the rounding."""
        held = self.train_classes[self.split.clients[client]]
        rows, weights = [np.empty(0, np.int64)], [np.empty(0)]
        for label, count in zip(*np.unique(held, return_counts=True), strict=True):
            if label >= 0 and len(pool := self.by_class[label]):
                wanted = min(-(-IMAGES * count // len(held)), len(pool))
                rows.append(rng.choice(pool, wanted, replace=False))
                weights.append(np.full(wanted, count / wanted))
        return np.concatenate(rows), np.concatenate(weights)
