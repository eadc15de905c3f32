"""PyTorch's global generator, which dropout and new layers draw from and all threads share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

IN_USE = threading.RLock()  # held by whoever draws, even where the numbers don't matter

# Layers that take most of a forward pass, and never draw. A subclass might.
_NEVER_DRAW = {
    nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm, nn.MaxPool2d, nn.AvgPool2d,
    nn.ReLU, nn.GELU, nn.SiLU,
}  # fmt: skip


class _States(threading.local):
    """Of the generator, for each thread."""

    found: Tensor | None = None  # within `seeded`: as it was before
    own: Tensor | None = None  # while it is lent out: as this thread left it


_states = _States()


@contextmanager
def seeded(rng: np.random.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Within it, this thread has the generator to itself, with a seed from `rng`.

    Other threads wait only if they ask for it too. Afterwards the generator is as it was.
    """
    seed, gpus = int(rng.integers(2**63)), [device] if device and device.type == "cuda" else []
    with IN_USE, torch.random.fork_rng(gpus):
        outer, _states.found = _states.found, torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            _states.found = outer


def lend_during_plain_layers(network: nn.Module) -> None:
    """Let other threads have the CPU's generator while a layer runs that can't want it."""
    # A hook inside one of these would turn off its fused evaluation, which rounds differently.
    fused = (each for each in network.modules() if isinstance(each, nn.TransformerEncoderLayer))
    for layer in set(network.modules()).difference(*(each.modules() for each in fused)):
        if type(layer) in _NEVER_DRAW:
            layer.register_forward_pre_hook(_lend)  # after the user's own hooks, which might draw
            layer.register_forward_hook(_take_back, prepend=True, always_call=True)


def _lend(*_: object) -> None:
    if _states.found is not None:
        _states.own = torch.get_rng_state()
        torch.set_rng_state(_states.found)
        IN_USE.release()


def _take_back(*_: object) -> None:
    if _states.own is not None:
        IN_USE.acquire()
        torch.set_rng_state(_states.own)
        _states.own = None
