"""A network whose state lies in three flat vectors, so that loading it is three copies."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fedquad_flwr.models.network import Network
from fedquad_flwr.tensors import Tensors


class Replica:
    """Weights, as they travel, are fp32 vectors: `parameters`, `buffers` and `counters`.

    Only the first is ever touched by an optimiser. A frozen backbone is in none of them.
    """

    def __init__(self, network: Network, device: str = "cpu", bf16: bool = False) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network.bf16 = bf16
        self.device = torch.device(device)
        if self.device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # or fp32 would keep only 10 bits
            torch.backends.cudnn.deterministic = True
        self._bn_momentum: float | None = None
        parts: dict[str, Tensors] = {"parameters": {}, "buffers": {}, "counters": {}}
        for name, tensor in network.state_dict(keep_vars=True).items():
            if network.spec.frozen and name.startswith("backbone."):
                continue
            kind = "buffers" if tensor.is_floating_point() else "counters"
            parts["parameters" if isinstance(tensor, nn.Parameter) else kind][name] = tensor
        self._parts = parts
        self.flat = {kind: self._flatten(kind) for kind in parts}
        self.parameters = self.flat["parameters"]
        self.gradient = torch.zeros_like(self.parameters)
        self._gradients = list(self._views("parameters", self.gradient).values())

    def load(self, weights: Tensors) -> None:
        for kind, vector in self.flat.items():
            vector.copy_(weights[kind].round() if kind == "counters" else weights[kind])

    def weights(self, device: torch.device | str = "cpu") -> Tensors:
        return {kind: v.to(device, torch.float32, copy=True) for kind, v in self.flat.items()}

    def train(self, bn_momentum: float) -> None:
        if not self.network.training or bn_momentum != self._bn_momentum:
            for module in self.network.train().modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.momentum = bn_momentum
            self._bn_momentum = bn_momentum

    def named(self, weights: Tensors) -> Tensors:
        """`weights` under the network's own names and shapes, on its device, for evaluation."""
        return {
            name: view
            for kind, vector in self.flat.items()
            for name, view in self._views(kind, weights[kind].to(vector.device)).items()
        }

    def differentiate(self, loss: Tensor) -> None:
        """Write the gradient of `loss` into `self.gradient`."""
        trained = list(self._parts["parameters"].values())
        found: Any = torch.autograd.grad(loss, trained, materialize_grads=True)
        torch._foreach_copy_(self._gradients, found)

    def _flatten(self, kind: str) -> Tensor:
        tensors = self._parts[kind]
        dtype = torch.int64 if kind == "counters" else torch.float32
        size = sum(math.prod(tensor.shape) for tensor in tensors.values())
        vector = torch.empty(size, dtype=dtype, device=self.device)
        for name, view in self._views(kind, vector).items():
            tensors[name].data = view.copy_(tensors[name].detach())
        return vector

    def _views(self, kind: str, vector: Tensor) -> Tensors:
        tensors = self._parts[kind]
        pieces = vector.split([tensor.numel() for tensor in tensors.values()])
        return {
            name: piece.as_strided(tensor.shape, tensor.stride())
            for (name, tensor), piece in zip(tensors.items(), pieces, strict=False)
        }
