"""The same dropout for the same seed, though clients train side by side.

A part of a step that may draw from PyTorch's global generator has it to itself meanwhile, seeded
from the client's own stream. The rest runs as freely as ever: convolutions and other plain layers,
the backward pass, the optimiser, and all of our own networks and terms.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fedquad_flwr.models.global_generator import lend_during_plain_layers, seeded
from fedquad_flwr.models.network import Network
from fedquad_flwr.seeds import generator

Part = Literal["forward", "backward", "terms"]

_FOUND: WeakKeyDictionary[Network, set[Part]] = WeakKeyDictionary()


class Randomness:
    """`parts` are those that may draw, and `rng` gives the client's stream for a purpose."""

    def __init__(
        self, parts: set[Part], rng: Callable[[str], np.random.Generator], device: torch.device
    ) -> None:
        self._rngs, self._device = {part: rng(f"pytorch {part}") for part in parts}, device

    def during(self, part: Part) -> AbstractContextManager[None]:
        return seeded(self._rngs[part], self._device) if part in self._rngs else nullcontext()


def passes_that_draw(network: Network) -> set[Part]:
    """The first call tries a step, which moves BatchNorm's statistics: load the weights after."""
    spec = network.spec
    if spec.built_in or spec.frozen:
        return set()
    if network.mean.is_cuda:  # one thread feeds a GPU, so nobody waits
        return {"forward", "backward"}
    if network not in _FOUND:
        # The user's own may draw only now and then, which no trial would show.
        _FOUND[network] = _tried(network) | ({"forward"} if spec.own_backbone else set())
        if _FOUND[network]:
            lend_during_plain_layers(network)
    return _FOUND[network]


def _tried(network: Network) -> set[Part]:
    spec, found = network.spec, set[Part]()
    blank = network.mean.new_zeros(2, spec.size, spec.size, spec.channels)
    with seeded(generator(0, "trial")):
        before = torch.get_rng_state()
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("checkpointing"):
                loss = network.train()(blank).sum()
        except RuntimeError:  # a checkpointed layer sets the generator back in the backward pass
            return {"forward", "backward"}
        between = torch.get_rng_state()
        if trained := [each for each in network.backbone.parameters() if each.requires_grad]:
            torch.autograd.grad(loss, trained, allow_unused=True)
        if not between.equal(before):
            found.add("forward")
        if not between.equal(torch.get_rng_state()):
            found.add("backward")
    return found
