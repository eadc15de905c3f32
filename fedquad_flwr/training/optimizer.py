"""The local optimiser: one fused kernel over the flat parameters."""

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedquad_flwr.config.schema import LocalConfig
from fedquad_flwr.tensors import Tensors


class Optimizer:
    """PyTorch's functions rather than its classes, whose first use imports its compiler (1 s)."""

    def __init__(self, cfg: LocalConfig, parameters: Tensor, state: Tensors) -> None:
        self.cfg, self.parameters = cfg, parameters
        self.state = {name: tensor.clone() for name, tensor in state.items()} or {
            "first": torch.zeros_like(parameters),
            "second": torch.zeros_like(parameters),
            "steps": parameters.new_zeros(()),
        }

    def step(self, gradient: Tensor, lr: float) -> None:
        cfg, state = self.cfg, self.state
        if cfg.optimizer == "adam":
            adam(
                [self.parameters], [gradient], [state["first"]], [state["second"]], [],
                [state["steps"]], fused=True, amsgrad=False, beta1=cfg.momentum, beta2=0.999,
                lr=lr, weight_decay=cfg.weight_decay, eps=1e-8, maximize=False,
            )  # fmt: skip
        else:
            sgd(
                [self.parameters], [gradient], [state["first"] if cfg.momentum else None],
                fused=True, momentum=cfg.momentum, lr=lr, weight_decay=cfg.weight_decay,
                dampening=0.0, nesterov=False, maximize=False,
            )  # fmt: skip
