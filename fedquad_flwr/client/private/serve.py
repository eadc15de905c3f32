"""A worker's reply to the private query. The noise is added where the sum would first be seen."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedquad_flwr.client.private import fixed_features, gradients, statistics, updates
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.privacy.gaussian import on_grid
from fedquad_flwr.queries.messages import Reply
from fedquad_flwr.tensors import nest

SUMS: dict[str, Callable[[Units], Tensor]] = {
    "count": statistics.count,
    "patches": statistics.patches,
    "mean": fixed_features.mean,
    "products": fixed_features.products,
    "head_gradient": fixed_features.head_gradient,
    "gradient": gradients.gradient,
    "lengths": updates.lengths,
    "update": updates.update,
    "local_layers": updates.local_layers,
    "centres": statistics.centres,
    "confidence": statistics.confidence,
}


def clipped_sum(units: Units) -> Reply:
    name = units.details["statistic"]
    total = torch.from_numpy(on_grid(SUMS[name](units).numpy()))
    return Reply(tensors={name: total} | nest("state", units.states))
