"""Sums over a frozen backbone's features: to centre them, to whiten them, and to train a head."""

import hashlib
import math
import threading
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedquad_flwr.client.memory import room
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.scattering import Scattering
from fedquad_flwr.objectives.targets import target_of

BIAS = 0.1  # the constant input of the head's bias, beside features of about length 1

_tables: dict[Any, "_Table"] = {}  # the latest used is last
_lock = threading.Lock()


def mean(units: Units) -> Tensor:
    return units.means(partial(_features, units))


def products(units: Units) -> Tensor:
    """Of the channels, over a unit's images and positions. Every unit's part has length 1."""
    channels = _checked_shape(units)[1]

    def factors(network: Network, rows: np.ndarray, _size: int) -> tuple[Tensor, Tensor]:
        found = 10 * normalize(_whitened(units, network, rows)).view(len(rows), -1, channels)
        return found, found

    return units.products(factors)


def head_gradient(units: Units) -> Tensor:
    """Of the loss of a linear head on the whitened features.

    A unit of n images gives their sum over the root of n, which is about as long as one image's.
    """
    head = units.shared("head", (units.classes, math.prod(_checked_shape(units)) + 1))
    table = _table_of(units)

    def factors(network: Network, rows: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
        inputs, labels = table.inputs(units, network, rows.flatten()), units.labels(rows)
        with torch.enable_grad():
            logits = linear(inputs, head).requires_grad_()
            [errors] = torch.autograd.grad(target_of(labels).loss(logits, labels), logits)
        errors *= len(labels) / (units.clip * size**0.5)
        return errors.view(*rows.shape, -1), inputs.view(*rows.shape, -1)

    return units.products(factors)


def _checked_shape(units: Units) -> tuple[int, int]:
    """`shape_of` the features, which the server's mean and whitening must fit."""
    with units.replicas.borrow() as replica:
        positions, channels = shape_of(replica.network)
    units.shared("mean", (positions * channels,))
    units.shared("whitening", (), (channels, channels))
    return positions, channels


@torch.no_grad()
def shape_of(network: Network) -> tuple[int, int]:
    """The features as positions and channels. Most backbones have one position."""
    spec = network.spec
    blank = network.mean.new_zeros(1, spec.size, spec.size, spec.channels, dtype=torch.uint8)
    features = network.eval().read_out(blank, "plain").shape[1]
    positions = Scattering.positions if spec.backbone == "scattering" else 1
    return positions, features // positions


def _features(units: Units, network: Network, rows: np.ndarray) -> Tensor:
    views = "mirrored" if units.cfg.model.readout == "mirrored" else "plain"
    return network.read_out(units.pixels(rows), views)


def _whitened(units: Units, network: Network, rows: np.ndarray) -> Tensor:
    """One matrix whitens the channels at every position. Until there is one, it is a number."""
    shared = units.order.shared
    centred = _features(units, network, rows) - shared["mean"]
    if not shared["whitening"].ndim:
        return centred * shared["whitening"]
    channels = centred.view(-1, len(shared["whitening"]))
    return linear(channels, shared["whitening"]).view(centred.shape)


class _Table:
    """The head's inputs, kept between rounds in half precision if there is room for them."""

    def __init__(self, units: Units) -> None:
        shape = len(units.order.store.labels), units.order.shared["head"].shape[1]
        device = units.order.shared["head"].device
        self.room, self.bytes = room(units.cfg, device) / 2, 2 * shape[0] * shape[1]
        fits = self.bytes <= self.room
        self._rows = torch.empty(shape, dtype=torch.float16, device=device) if fits else None
        self._known = np.zeros(shape[0], bool)

    def inputs(self, units: Units, network: Network, rows: np.ndarray) -> Tensor:
        if self._rows is not None and self._known[rows].all():
            return self._rows.index_select(0, torch.from_numpy(rows).to(self._rows.device)).float()
        found = normalize(pad(_whitened(units, network, rows), (0, 1), value=BIAS)).half()
        if self._rows is not None:
            self._rows[torch.from_numpy(rows)], self._known[rows] = found, True
        return found.float()


def _table_of(units: Units) -> _Table:
    shared, digest = units.order.shared, hashlib.sha256()
    for name in ("mean", "whitening"):
        digest.update(shared[name].cpu().numpy().tobytes())
    key = (units.replicas, units.order.store, units.cfg.model.readout, digest.digest())
    with _lock:
        table = _tables[key] = _tables.pop(key) if key in _tables else _Table(units)
        # A sweep may run two at once. Others are over.
        while len(_tables) > (2 if 2 * table.bytes <= table.room else 1):
            del _tables[next(iter(_tables))]
    return table
