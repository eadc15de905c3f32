"""From the clients' average to the new global parameters."""

import torch
from torch import Tensor

from fedquad_flwr.config.schema import ServerConfig
from fedquad_flwr.tensors import Tensors


def server_step(cfg: ServerConfig, old: Tensor, average: Tensor, state: Tensors) -> Tensor:
    """Updates `state`. It sees parameters alone: BatchNorm's statistics are plainly averaged."""
    if cfg.name != "adam" and cfg.lr == 1 and not cfg.momentum:
        return average
    change = average - old
    if cfg.name != "adam":
        state["first"] = cfg.momentum * state.get("first", 0) + change
        return old + cfg.lr * state["first"]
    state["first"] = cfg.momentum * state.get("first", 0) + (1 - cfg.momentum) * change
    state["second"] = cfg.beta2 * state.get("second", 0) + (1 - cfg.beta2) * change * change
    return old + cfg.lr * state["first"] / (torch.sqrt(state["second"]) + cfg.tau)
