"""Labels for a client's unlabelled images, from a moving average of the global models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fedquad_flwr.config.rules import BELOW_ONE, NOT_NEGATIVE, SHARE
from fedquad_flwr.data.labels import NO_LABEL
from fedquad_flwr.methods.term import Term
from fedquad_flwr.tensors import Tensors, nest, under


@dataclass
class PseudoLabels(Term):
    """The teacher labels the images that it is surest of, and the other terms train on them."""

    keep: Annotated[float, SHARE]  # the share of a client's unlabelled images that get a label
    momentum: Annotated[float, BELOW_ONE]  # of the teacher, for each round
    warm_up: Annotated[int, NOT_NEGATIVE]  # rounds on the labelled images alone
    needs_head = True
    weighted = False
    replayable = True

    def guess(
        self, logits_under: Callable[[Tensors], Tensor], labels: Tensor, shared: Tensors
    ) -> Tensor | None:
        if not (teacher := under("teacher", shared)) or shared["teacher rounds"] < self.warm_up:
            return None
        confidence, guesses = logits_under(teacher).softmax(1).max(1)
        doubted = confidence.argsort(descending=True, stable=True)
        guesses[doubted[math.ceil(self.keep * len(guesses)) :]] = NO_LABEL
        return guesses

    def follow(self, shared: Tensors, weights: Tensors) -> None:
        """At first it is the plain mean of the models so far, so that it soon forgets the start."""
        rounds, teacher = shared.get("teacher rounds", torch.zeros(())), under("teacher", shared)
        past = min(self.momentum, float(rounds / (rounds + 1)))
        shared |= nest("teacher", {k: t.lerp(teacher.get(k, t), past) for k, t in weights.items()})
        shared["teacher rounds"] = rounds + 1
