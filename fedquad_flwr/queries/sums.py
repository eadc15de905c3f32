"""A weighted mean whose bits don't depend on the order or grouping of its terms."""

import numpy as np
import torch

from fedquad_flwr.queries.messages import BadReply
from fedquad_flwr.tensors import Tensors, under

SCALE = 2.0**36  # fixed point: integers add exactly
LIMIT = 2.0**25  # on a value's size, so that the sum stays within int64
SENDERS = "senders"  # in a partial sum, the prefix for the counts of a tensor that only some had

Arrays = dict[str, np.ndarray]


class WeightedSum:
    """Sums fp32 tensors in fixed point, each weighted by its share of `planned` images.

    An update may lack some tensors: each is averaged over the updates that have it.
    With `dtype=np.float64` it takes and gives float64 tensors instead.
    It uses NumPy, whose arithmetic leaves no threads spinning on the cores that train.
    """

    def __init__(self, planned: int, dtype: type[np.floating] = np.float32) -> None:
        self.planned, self.dtype = planned, dtype
        self.images = 0
        self.values = 0  # the numbers in all the updates together
        self._totals: Arrays = {}
        self._senders: Arrays = {}  # for each total, its images and its updates

    def add(self, update: Tensors, images: int) -> None:
        """One client's update. If it is refused, the sum is as it was."""
        check_finite(update, self.dtype)
        if not 0 < images <= 2 * self.planned:
            raise BadReply(f"it reports {images} images")
        factor = self._factor(images)
        self._fold({name: _fixed(each.numpy(), factor) for name, each in update.items()}, images, 1)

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
        self._fold(terms, sum(images), len(images))
        return True

    def merge(self, partial: Tensors, images: int, updates: int = 1) -> None:
        """The `partial()` of another sum with the same plan, which held this many `updates`."""
        terms = {name: tensor.numpy().copy() for name, tensor in partial.items()}
        senders = {name: terms.pop(f"{SENDERS}/{name}") for name in under(SENDERS, partial)}
        self._fold(terms, images, updates, senders)

    def partial(self) -> Tensors:
        some = {
            f"{SENDERS}/{name}": each
            for name, each in self._senders.items()
            if each[0] < self.images
        }
        return {name: torch.from_numpy(each) for name, each in (self._totals | some).items()}

    def mean(self) -> Tensors:
        """Over the images that were added, which may be fewer than planned."""
        means = {}
        for name, total in self._totals.items():
            factor = self.planned / int(self._senders[name][0]) / SCALE
            mean = np.multiply(total, factor, out=np.empty(total.shape, self.dtype))  # in float64
            means[name] = torch.from_numpy(mean)
        return means

    def _factor(self, images: int) -> np.floating:
        return self.dtype(SCALE * images / self.planned)

    def _fold(
        self, terms: Arrays, images: int, updates: int, senders: Arrays | None = None
    ) -> None:
        for name, term in terms.items():
            if term.shape != self._totals.get(name, term).shape:
                raise BadReply(f"its {name} has the wrong shape")
        for name, term in terms.items():
            if self._totals.setdefault(name, term) is not term:
                self._totals[name] += term
            sent = (senders or {}).get(name, np.array([images, updates]))
            self._senders[name] = self._senders.get(name, 0) + sent
            self.values += int(sent[1]) * term.size
        self.images += images


def _fixed(values: np.ndarray, factor: np.floating) -> np.ndarray:
    return np.rint(values * factor, out=np.empty(values.shape, np.int64), casting="unsafe")


def check_finite(update: Tensors, dtype: type[np.floating] = np.float32) -> None:
    for name, tensor in update.items():
        if tensor.dtype != getattr(torch, dtype.__name__):
            raise BadReply(f"its {name} is not fp{np.finfo(dtype).bits}")
        values = tensor.numpy()
        if not (values.max(initial=0) < LIMIT and values.min(initial=0) > -LIMIT):
            raise BadReply(f"its {name.rpartition('/')[2]} diverged: not finite, or above 2^25")
