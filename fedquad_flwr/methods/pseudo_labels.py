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


@dataclass
class PseudoLabels(Term):
    """The teacher labels the images that it is surest of, and the other terms train on them."""

    keep: Annotated[float, SHARE]  # the share of a client's unlabelled images that get a label
    momentum: Annotated[float, BELOW_ONE]  # of the teacher, for each round
    warm_up: Annotated[float, SHARE]  # of the rounds, over which that share grows from 0
    needs_head = True
    weighted = False
    replayable = True

    def guess(
        self, logits_under: Callable[[Tensors], Tensor], shared: Tensors, rounds: int
    ) -> Tensor | None:
        """Each class keeps the same share of its guesses, or the easy ones would crowd it out."""
        if not (teacher := under("teacher", shared)):
            return None
        share = self.keep * min(1, int(shared["teacher rounds"]) / (self.warm_up * rounds))
        confidence, guesses = logits_under(teacher).softmax(1).max(1)
        ranked = confidence.argsort(descending=True, stable=True)
        for members in [ranked[guesses[ranked] == each] for each in guesses.unique()]:
            guesses[members[round(share * len(members)) :]] = NO_LABEL
        return guesses

    def follow(self, shared: Tensors, weights: Tensors) -> None:
        """At first it is the plain mean of the models so far, so that it soon forgets the start."""
        rounds, teacher = shared.get("teacher rounds", torch.zeros(())), under("teacher", shared)
        past = min(self.momentum, float(rounds / (rounds + 1)))
        shared |= nest("teacher", {k: t.lerp(teacher.get(k, t), past) for k, t in weights.items()})
        shared["teacher rounds"] = rounds + 1
