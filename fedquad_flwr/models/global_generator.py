"""PyTorch's global generator, which dropout and new layers draw from and all threads share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_IN_USE = threading.RLock()


@contextmanager
def seeded(rng: np.random.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Within it, this thread has the generator to itself, with a seed from `rng`.

    Other threads wait only if they ask for it too. Afterwards the generator is as it was.
    """
    seed, gpus = int(rng.integers(2**63)), [device] if device and device.type == "cuda" else []
    with _IN_USE, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
