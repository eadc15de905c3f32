"""The local optimiser: one fused kernel over the flat parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedquad_flwr.config.schema import LocalConfig
from fedquad_flwr.tensors import Tensors


class Optimizer:
    """PyTorch's functions rather than its classes, whose first use imports its compiler (1 s)."""

    def __init__(
        self,
        cfg: LocalConfig,
        parameters: Tensor,
        kept: Tensors,
        hold: Callable[[Tensor], Tensor],
    ) -> None:
        """`kept` is an earlier round's `state`, or empty. `hold` is the visit's."""
        self.cfg, self.parameters = cfg, parameters
        zeros = torch.zeros_like(parameters)
        self._lr = 0.0
        self._held_lr = hold(zeros[0]) if parameters.is_cuda else None  # where a recording reads it
        start = kept or {"first": zeros, "second": zeros, "steps": zeros[0]}
        self.state = {name: hold(start[name]) for name in ("first", "second", "steps")}

    def schedule(self, past: float) -> None:
        """`past` is the share of the rounds. `decay` falls linearly to zero from half way."""
        lr = self.cfg.lr * (min(1, 2 * (1 - past)) if self.cfg.schedule == "decay" else 1)
        if self._held_lr is not None and lr != self._lr:
            self._held_lr.fill_(lr)
        self._lr = lr

    def step(self, gradient: Tensor) -> None:
        cfg, state = self.cfg, self.state
        lr: Any = self._lr if self._held_lr is None else self._held_lr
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
