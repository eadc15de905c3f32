"""What a client can do to its update before it sends it. docs/aggregation.md has examples.

Ours use NumPy, whose arithmetic leaves no threads spinning on the cores that train.
"""

import math
from dataclasses import dataclass
from inspect import signature
from typing import Annotated, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.config.parts import build_part, check_part, find_part
from fedquad_flwr.config.rules import SHARE
from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.participation import share_of
from fedquad_flwr.tensors import Tensors

BLOCK = 256  # values that share a scale
LEVELS = 127  # on each side of zero, in a signed byte


class Transform(Protocol):
    """Subclass it. The constructor's arguments come from `transform_settings`.

    error_feedback: whether the client keeps what was lost, and adds it to its next update.
    """

    error_feedback: bool = False

    def encode(self, values: Tensor, rng: np.random.Generator) -> Tensors:
        """At the client: the tensors to send. The next transform gets the one named `values`.

        Their names, shapes and types may depend on the length of `values` alone.

        values: an fp32 vector on the CPU, not to be changed in place. For the first transform it
            is the parameters as trained less those received.
        rng: seeded by the run, the round and the client.
        """

    def decode(self, sent: Tensors, size: int) -> Tensor:
        """At the server: an fp32 vector of length `size`. Raise ValueError if `sent` is nonsense.

        sent: with the names, shapes and types that `encode` gives.
        """
        return sent["values"]


@dataclass
class TopK(Transform):
    """Sends the `keep` share of the values that are largest in size, and where they were.

    The places take a bit for every value, or four bytes for each that is kept if that is less.
    """

    keep: Annotated[float, SHARE] = 0.8
    error_feedback: Literal[True, False] = True

    def encode(self, values: Tensor, rng: np.random.Generator) -> Tensors:
        sizes, count = np.abs(values.numpy()), math.ceil(share_of(self.keep, len(values)))
        least = np.partition(sizes, -count)[-count]
        kept = sizes > least
        kept[np.flatnonzero(sizes == least)[: count - kept.sum()]] = True  # ties: the first ones
        if 32 * count < len(values):
            return _tensors(values=values.numpy()[kept], indices=np.flatnonzero(kept).astype("i4"))
        return _tensors(values=values.numpy()[kept], mask=np.packbits(kept))

    def decode(self, sent: Tensors, size: int) -> Tensor:
        if "mask" in sent:
            indices = np.flatnonzero(np.unpackbits(sent["mask"].numpy()).view(bool))
        else:
            indices = sent["indices"].numpy()
        rising = len(indices) == len(sent["values"]) and (indices[1:] > indices[:-1]).all()
        if not rising or indices[0] < 0 or indices[-1] >= size:
            raise ValueError("the indices don't give each value a place of its own")
        values = np.zeros(size, np.float32)
        values[indices] = sent["values"].numpy()
        return torch.from_numpy(values)


@dataclass
class Quantise(Transform):
    """Rounds each value to a signed byte, on a scale that fits the largest of its block."""

    error_feedback: Literal[True, False] = True

    def encode(self, values: Tensor, rng: np.random.Generator) -> Tensors:
        blocks = np.pad(values.numpy(), (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
        scales = np.maximum(np.abs(blocks).max(1) / LEVELS, np.finfo(np.float32).tiny)
        levels = np.rint(blocks / scales[:, None]).ravel()[: len(values)]
        return _tensors(values=levels.astype(np.int8), scales=scales)

    def decode(self, sent: Tensors, size: int) -> Tensor:
        scales = sent["scales"].numpy().repeat(BLOCK)[:size]
        with np.errstate(all="ignore"):  # the server refuses an update that is not finite
            return torch.from_numpy(sent["values"].numpy() * scales)


TRANSFORMS: dict[str, type[Transform]] = {"top_k": TopK, "quantise": Quantise}


def build_transforms(cfg: Config) -> list[Transform]:
    """Each gets those of `transform_settings` that its constructor names."""
    chain, unused = [], set(cfg.transform_settings)
    for name in cfg.transforms:
        kind = find_part("transforms", name, Transform, TRANSFORMS)
        own = {k: v for k, v in cfg.transform_settings.items() if k in signature(kind).parameters}
        check_part("transform_settings", kind, own)
        chain.append(build_part("transform_settings", kind, own))
        unused -= own.keys()
    if unused:
        raise FedQuadError(
            f"transform_settings.{min(unused)} would have no effect: it is a setting of none of "
            f"transforms=[{','.join(cfg.transforms)}]"
        )
    return chain


def _tensors(**arrays: np.ndarray) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
