"""Labels for a client's unlabelled images, from a moving average of the global models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fedquad_flwr.config.rules import BELOW_ONE, SHARE
from fedquad_flwr.data.labels import NO_LABEL
from fedquad_flwr.methods.term import Term
from fedquad_flwr.tensors import Tensors, nest, under

ALIGNMENTS = 2  # times that the guesses are scaled toward the client's mix of classes


@dataclass
class PseudoLabels(Term):
    """The teacher labels the images that it is surest of, and the other terms train on them."""

    keep: Annotated[float, SHARE]  # the share of a client's unlabelled images that get a label
    momentum: Annotated[float, BELOW_ONE]  # of the teacher, for each round
    warm_up: Annotated[float, BELOW_ONE]  # the share of the rounds on the labelled images alone
    needs_head = True
    weighted = False
    replayable = True

    def can_guess(self, shared: Tensors, rounds: int) -> bool:
        return int(shared.get("teacher rounds", 0)) >= max(1, self.warm_up * rounds)

    def guess(
        self, logits_under: Callable[[Tensors], Tensor], labels: Tensor, shared: Tensors
    ) -> Tensor:
        chances = logits_under(under("teacher", shared)).double().softmax(1).clamp_min(1e-30)
        # Without this, a class that the teacher favours would be guessed, and so favoured, more.
        for _ in range(ALIGNMENTS if len(labels) else 0):
            chances *= _class_mix(labels, chances.shape[1]) / chances.mean(0)
            chances /= chances.sum(1, keepdim=True)
        confidence, guesses = chances.max(1)
        ranked = confidence.argsort(descending=True, stable=True)
        guesses[ranked[max(1, round(self.keep * len(ranked))) :]] = NO_LABEL
        return guesses

    def follow(self, shared: Tensors, weights: Tensors) -> None:
        """At first it is the plain mean of the models so far, so that it soon forgets the start."""
        rounds, teacher = shared.get("teacher rounds", torch.zeros(())), under("teacher", shared)
        past = min(self.momentum, float(rounds / (rounds + 1)))
        shared |= nest("teacher", {k: t.lerp(teacher.get(k, t), past) for k, t in weights.items()})
        shared["teacher rounds"] = rounds + 1


def _class_mix(labels: Tensor, classes: int) -> Tensor:
    """The labels' shares, drawn toward even ones as far as chance explains them (James-Stein)."""
    shares = labels.bincount(minlength=classes).double() / len(labels)
    chi_square = len(labels) * classes * (shares - 1 / classes).square().sum()
    by_chance = ((classes - 1) / chi_square).clamp(max=1)
    return shares.lerp(torch.full_like(shares, 1 / classes), by_chance)
