"""A worker's reply to the private query. The noise is added where the sum would first be seen."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedquad_flwr.client.private import fixed_features, gradients, statistics, updates
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.privacy.gaussian import on_grid
from fedquad_flwr.queries.messages import BadReply, Reply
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
OF_WHOLE_CLIENTS = ("lengths", "update", "local_layers")
OF_FIXED_FEATURES = ("mean", "products", "head_gradient")


def clipped_sum(units: Units) -> Reply:
    name, spec = units.details["statistic"], units.replicas.spec
    # What a task asks for isn't trusted to fit its unit or its network.
    if name in OF_WHOLE_CLIENTS and units.cfg.privacy.unit != "client":
        raise BadReply(f"the sum {name} is bounded only for privacy.unit=client")
    if name in OF_FIXED_FEATURES and not spec.frozen:
        raise BadReply(f"the sum {name} needs a frozen backbone")
    units.needs_weights = name not in (*OF_FIXED_FEATURES, "patches", "local_layers")
    total = torch.from_numpy(on_grid(SUMS[name](units).numpy()))
    return Reply(tensors={name: total} | nest("state", units.states))
