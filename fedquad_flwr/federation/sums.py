"""A weighted mean whose bits don't depend on the order or grouping of its terms."""

import numpy as np
import torch

from fedquad_flwr.tensors import Tensors

SCALE = 2.0**36  # fixed point: integers add exactly
LIMIT = 2.0**25  # on a value's size, so that the sum stays within int64


class BadUpdate(Exception):
    """An update that must not enter the sum."""


class WeightedSum:
    """Sums fp32 tensors in fixed point, each weighted by its share of `planned` images.

    It uses NumPy, whose arithmetic leaves no threads spinning on the cores that train.
    """

    def __init__(self, planned: int) -> None:
        self.planned = planned
        self.images = 0
        self._totals: dict[str, np.ndarray] = {}

    def add(self, update: Tensors, images: int) -> None:
        """One client's update. If it is refused, the sum is as it was."""
        check_finite(update)
        if not 0 < images <= 2 * self.planned:
            raise BadUpdate(f"it reports {images} images")
        factor = self._factor(images)
        self._fold({name: _fixed(each.numpy(), factor) for name, each in update.items()}, images)

    def add_at_once(self, pairs: list[tuple[Tensors, int]]) -> bool:
        """`add` for each update and its images, on their device, with the same bits.

        Unless all are alike and sound it adds none and returns False: `add` can then tell which.
        """
        updates, images = zip(*pairs, strict=True)
        forms = {tuple((k, t.shape, t.dtype, t.device) for k, t in u.items()) for u in updates}
        if len(forms) > 1 or not 0 < min(images) <= max(images) <= 2 * self.planned:
            return False
        factors, terms = torch.tensor([self._factor(each) for each in images]), {}
        for name, first in updates[0].items():
            rows = torch.stack([update[name].flatten() for update in updates])
            sound = rows.dtype == torch.float32 and bool((rows.abs() < LIMIT).all())
            if not sound or first.shape != self._totals.get(name, first).shape:
                return False
            fixed = rows.mul_(factors.to(rows.device)[:, None]).round_().sum(0, dtype=torch.int64)
            terms[name] = fixed.view(first.shape).cpu().numpy()
        self._fold(terms, sum(images))
        return True

    def merge(self, partial: Tensors, images: int) -> None:
        """The `partial()` of another sum with the same plan."""
        self._fold({name: tensor.numpy().copy() for name, tensor in partial.items()}, images)

    def partial(self) -> Tensors:
        return {name: torch.from_numpy(total) for name, total in self._totals.items()}

    def mean(self) -> Tensors:
        """Over the images that were added, which may be fewer than planned."""
        factor = self.planned / self.images / SCALE
        return {
            name: torch.from_numpy(np.asarray(total * factor, np.float32))
            for name, total in self._totals.items()
        }

    def _factor(self, images: int) -> np.float32:
        return np.float32(SCALE * images / self.planned)

    def _fold(self, terms: dict[str, np.ndarray], images: int) -> None:
        for name, term in terms.items():
            if term.shape != self._totals.get(name, term).shape:
                raise BadUpdate(f"its {name} has the wrong shape")
        for name, term in terms.items():
            if self._totals.setdefault(name, term) is not term:
                self._totals[name] += term
        self.images += images


def _fixed(values: np.ndarray, factor: np.float32) -> np.ndarray:
    return np.rint(values * factor, out=np.empty(values.shape, np.int64), casting="unsafe")


def check_finite(update: Tensors) -> None:
    for name, tensor in update.items():
        if tensor.dtype != torch.float32:
            raise BadUpdate(f"its {name} is not fp32")
        values = tensor.numpy()
        if not (values.max(initial=0) < LIMIT and values.min(initial=0) > -LIMIT):
            raise BadUpdate(f"its {name.rpartition('/')[2]} diverged: not finite, or above 2^25")
