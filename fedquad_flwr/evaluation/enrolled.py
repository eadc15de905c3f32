"""Classifying with classes that were enrolled from a few images, and never trained.

An enrolled class has only a centre. It wins if that centre is the nearest of all, and otherwise
the trained classifier decides as it did before. Plain distance would serve it badly, for two
reasons. Training stretches the directions in which the trained centres differ, and those say
little about a new class, so they are shrunk. And the mean of five images is noisy, which adds to
every distance from it, so nearness is a cosine, as seen from the middle of the trained centres.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedquad_flwr.models.spec import ModelSpec

# How much of a length is kept within the trained centres' span: BALANCE * standing_out**POWER,
# where the enrolled centres stand out of that span by so many times the trained centres' spread.
# Less favours the enrolled classes. `benchmarks/enrol.py` measures both sides.
BALANCE, POWER, LEAST_KEPT = 0.65, 1.5, 0.15
REACH = 0.5  # an image that is less than this share as far out as a centre counts as less near
# The viewpoint lies this far outside the embedding's space, relative to the shrunk spread. Then
# points in one direction but at different distances stay apart, even in a single dimension.
HEIGHT = 0.25


class Nearness:
    """The first `trained` of the `centres` are of trained classes. A class with none has NaN."""

    def __init__(self, centres: Tensor, trained: int) -> None:
        self.absent = centres[:, 0].isnan()
        known = centres[:trained][~self.absent[:trained]]
        self.middle = known.mean(0)
        _, lengths, axes = torch.linalg.svd((known - self.middle).double(), full_matrices=False)
        self.span = axes[lengths > 1e-4 * lengths[0]].float()
        new = centres[trained:] - self.middle
        spread, outside = _rms(known - self.middle), _rms(new - new @ self.span.T @ self.span)
        standing_out = outside / spread if spread else math.inf
        self.kept = min(max(BALANCE * standing_out**POWER, LEAST_KEPT), 1.0)
        self.height = HEIGHT * self.kept * spread
        seen = self._as_seen(centres.nan_to_num())
        self.directions, self.reach = normalize(seen), (REACH * seen.norm(dim=1)).clamp_min(1e-12)

    def __call__(self, embeddings: Tensor) -> Tensor:
        """About the cosine of each embedding with each centre; -1 for a class with none."""
        seen = self._as_seen(embeddings)
        lengths = torch.maximum(seen.norm(dim=1, keepdim=True), self.reach)
        return (seen @ self.directions.T / lengths).masked_fill(self.absent, -1)

    def _as_seen(self, points: Tensor) -> Tensor:
        points = points - self.middle
        shrunk = points - (1 - self.kept) * (points @ self.span.T @ self.span)
        return torch.cat([shrunk, self.height * torch.ones_like(points[:, :1])], 1)


def with_enrolled(logits: Tensor, cosines: Tensor, spec: ModelSpec) -> Tensor:
    """`logits` with the enrolled classes' columns filled in from the `Nearness` of each image."""
    trained = spec.trained_classes
    logits, lead = logits[:, :trained], cosines[:, trained:] - cosines[:, :trained].amax(1, True)
    return torch.cat([logits, logits.amax(1, keepdim=True) + spec.enrolled_scale * lead], 1)


def _rms(rows: Tensor) -> float:
    """The root of the rows' mean squared length; 0 if there are none."""
    return float(rows.norm()) / max(len(rows), 1) ** 0.5
