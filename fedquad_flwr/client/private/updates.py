"""By client: all that a visit gives, as one vector of length at most 1."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedquad_flwr.client.answers import training
from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.models.replica import LOCAL
from fedquad_flwr.privacy.clipping import clipped
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.tensors import Tensors, moved, nest, under

LENGTHS_SHARE = 0.05  # of a round's budget, for how long the parts are beside their bounds
NEAR, FAR = 2.0, 8.0  # the doublings of a bound that can be told, in a round and before the first


class Part(NamedTuple):
    """One tensor of an update, as the server lists them in a task's `parts`."""

    name: str
    shape: tuple[int, ...]
    bound: float  # on its length
    share: float  # of the budget


def update(units: Units) -> Tensor:
    """The clipped parts, and after them their `lengths`."""
    parts = parts_of(units.details)

    def work(executor: Executor, alone: list[int]) -> Tensor:
        found, state = _trained(units, alone[0], executor)
        units.states.update(nest(alone[0], moved(state, "cpu")))
        vector = (1 - LENGTHS_SHARE) ** 0.5 * _joined(parts, found)
        return clipped(torch.cat([vector, LENGTHS_SHARE**0.5 * _lengths(parts, found, NEAR)])[None])

    task, host = units.order[:2]
    total = units.summed(work, ([client] for client in task.clients))
    if host.at_site and not units.states:  # or a missing ticket would show that it failed
        units.states = nest(task.clients[0], host.store_state(task, {"none": torch.zeros(1)}))
    return total


def lengths(units: Units) -> Tensor:
    """Of a visit that is then forgotten, for the first round's bounds."""

    def work(executor: Executor, alone: list[int]) -> Tensor:
        found, _ = _trained(units, alone[0], executor)
        return clipped(_lengths(parts_of(units.details), found, FAR)[None])

    return units.summed(work, ([client] for client in units.order.task.clients))


def local_layers(units: Units) -> Tensor:
    """How each client's local layers have changed, and a part `trained` that counts the clients."""
    task, host = units.order[:2]

    def work(executor: Executor, alone: list[int]) -> Tensor:
        state = moved(host.load_state(task, under(alone[0], units.order.states)), "cpu")
        start = moved(executor.replica.untrained_local, "cpu")
        found = {kind: state[kind] - start[kind] for kind in LOCAL if kind in state}
        found |= {"trained": torch.ones(())} if found else {}
        return clipped(_joined(parts_of(units.details), found)[None])

    return units.summed(work, ([client] for client in task.clients))


def changes(values: Tensors, received: Tensors) -> Tensors:
    """An answer's values, with the change of the weights in their place."""
    values = moved(values, "cpu")
    return values | {f"weights/{k}": values[f"weights/{k}"] - received[k].cpu() for k in received}


def _trained(units: Units, client: int, executor: Executor) -> tuple[Tensors, Tensors]:
    work = training(units.order, client, executor)
    while True:
        try:
            next(work)
        except StopIteration as end:
            values, covered, state, _ = end.value
            values = values | (covered(Threshold(0)) if covered else {})
            return changes(values, units.order.weights), state


def parts_of(details: dict[str, Any]) -> list[Part]:
    return [Part(name, tuple(shape), *rest) for name, shape, *rest in details["parts"]]


def _joined(parts: list[Part], found: Tensors) -> Tensor:
    """A part that the client lacks is zeros, since an error would tell of its images."""
    return torch.cat([
        part.share**0.5 * clipped(found[part.name].reshape(1, -1).float() / part.bound)
        if _has(part, found) else torch.zeros(prod(part.shape))
        for part in parts
    ])  # fmt: skip


def _lengths(parts: list[Part], found: Tensors, reach: float) -> Tensor:
    """For each part, by how many doublings it exceeds its bound, as a share of `reach`."""
    ratios = [float(found[p.name].norm()) / p.bound if _has(p, found) else 1.0 for p in parts]
    return (torch.tensor(ratios).log2() / reach).nan_to_num(0).clamp(-1, 1) / len(parts) ** 0.5


def _has(part: Part, found: Tensors) -> bool:
    return part.name in found and found[part.name].shape == part.shape
