"""A network whose state lies in a few flat vectors, so that loading it is a few copies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.network import Network
from fedquad_flwr.tensors import Tensors

SHARED = ("parameters", "buffers", "counters")
LOCAL = tuple(f"local/{kind}" for kind in SHARED)


class Replica:
    """Weights, as they travel, are the fp32 vectors named in `SHARED`.

    A network with local layers also has those in `LOCAL`. Frozen layers are in none of them.
    `parameters` is all that an optimiser touches: the shared parameters, then the local ones.
    """

    def __init__(self, network: Network, device: str = "cpu", bf16: bool = False) -> None:
        self.network = network.place(device)
        self.network.bf16 = bf16
        self.device = torch.device(device)
        if self.device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # or fp32 would keep only 10 bits
            torch.backends.cudnn.deterministic = True
        self._bn_momentum: float | None = None
        shared, local = network.changing_tensors()
        self._parts = _by_kind(SHARED, shared) | (_by_kind(LOCAL, local) if local else {})
        self._flatten()
        self.spares: list[Replica] = []  # copies that its visits reuse, such as for a teacher
        self.untrained_local = self.local_weights(self.device)

    def load(self, weights: Tensors) -> None:
        """A network with local layers needs their weights too, so none is used by accident."""
        for kind, vector in self.flat.items():
            if weights[kind].shape != vector.shape:
                name = self.network.spec.backbone
                raise FedQuadError(f"the weights don't fit {name}: has its code changed?")
            vector.copy_(weights[kind] if vector.is_floating_point() else weights[kind].round())
        for buffer, view in self._converted:
            buffer.copy_(view)

    def weights(self, device: torch.device | str = "cpu") -> Tensors:
        return self._copies(SHARED, device)

    def local_weights(self, device: torch.device | str = "cpu") -> Tensors:
        return self._copies(LOCAL, device) if LOCAL[0] in self.flat else {}

    def all_weights(self) -> Tensors:
        """The shared and the local ones, on its device."""
        return self._copies(tuple(self.flat), self.device)

    def mask_of(self, parameters: list[nn.Parameter]) -> Tensor:
        """Where these lie in `self.parameters`."""
        chosen = set(map(id, parameters))
        found = [torch.full((each.numel(),), id(each) in chosen) for each in self._trained]
        return torch.cat(found).to(self.device)

    def train(self, bn_momentum: float) -> None:
        if not self.network.training or bn_momentum != self._bn_momentum:
            for module in self.network.train().modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.momentum = bn_momentum
            self._bn_momentum = bn_momentum

    def named(self, weights: Tensors) -> Tensors:
        """`weights` under the network's own names and shapes, on its device, for evaluation."""
        return {
            name: view.to(tensors[name].dtype)
            for kind, tensors in self._parts.items()
            for name, view in _views(tensors, weights[kind].to(self.device)).items()
        }

    def variances(self, kind: str) -> Tensor:
        """The mask of BatchNorm's variances in one of the vectors, on the CPU."""
        mask = torch.zeros(len(self.flat[kind]), dtype=torch.bool)
        for name, view in _views(self._parts[kind], mask).items():
            view.fill_(name.endswith("running_var"))
        return mask

    def differentiate(self, loss: Tensor, only: list[nn.Parameter] | None = None) -> None:
        """Write the gradient of `loss` into `self.gradient`. It is zero outside `only`."""
        found: Any = torch.autograd.grad(loss, only or self._trained, materialize_grads=True)
        if not only:
            torch._foreach_copy_(self._gradients, found)
            return
        places = dict(zip(map(id, self._trained), self._gradients, strict=True))
        self.gradient.zero_()
        torch._foreach_copy_([places[id(each)] for each in only], found)

    @contextmanager
    def shifted(self, offset: Tensor) -> Iterator[None]:
        """Meanwhile its parameters are off by `offset`. Then all is as it was, statistics too."""
        vectors = [*self.flat.values(), *(buffer for buffer, _ in self._converted)]
        before = [each.clone() for each in vectors]
        self.parameters += offset
        yield
        for vector, values in zip(vectors, before, strict=True):
            vector.copy_(values)

    def _copies(self, kinds: tuple[str, ...], device: torch.device | str) -> Tensors:
        for buffer, view in self._converted:
            view.copy_(buffer)
        return {kind: self.flat[kind].to(device, torch.float32, copy=True) for kind in kinds}

    def _flatten(self) -> None:
        """Make the network's tensors views of the vectors."""
        sizes = {kind: sum(map(torch.numel, each.values())) for kind, each in self._parts.items()}
        trained = self._parts["parameters"] | self._parts.get("local/parameters", {})
        size, shared = sum(map(torch.numel, trained.values())), sizes["parameters"]
        self.parameters = torch.empty(size, dtype=torch.float32, device=self.device)
        self.gradient = torch.zeros_like(self.parameters)
        self._trained = list(trained.values())
        self._gradients = list(_views(trained, self.gradient).values())
        self.flat: Tensors = {}
        self._converted: list[tuple[Tensor, Tensor]] = []  # buffers of other types, such as bool
        for kind, tensors in self._parts.items():
            if kind.endswith("parameters"):
                vector = self.parameters[shared:] if kind in LOCAL else self.parameters[:shared]
            else:
                dtype = torch.int64 if kind.endswith("counters") else torch.float32
                vector = torch.empty(sizes[kind], dtype=dtype, device=self.device)
            self.flat[kind] = vector
            for name, view in _views(tensors, vector).items():
                tensor = tensors[name]
                view.copy_(tensor.detach())
                if tensor.dtype == view.dtype:
                    tensor.data = view
                else:
                    self._converted.append((tensor, view))


def _by_kind(names: tuple[str, ...], tensors: Tensors) -> dict[str, Tensors]:
    parameters, buffers, counters = parts = Tensors(), Tensors(), Tensors()
    for name, tensor in tensors.items():
        part = buffers if tensor.is_floating_point() else counters
        (parameters if isinstance(tensor, nn.Parameter) else part)[name] = tensor
    return dict(zip(names, parts, strict=True))


def _views(tensors: Tensors, vector: Tensor) -> Tensors:
    """A piece of `vector` in the shape of each, and in its order in memory, without its gaps."""
    pieces = vector.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: piece.as_strided(tensor.shape, torch.empty_like(tensor).stride())
        for (name, tensor), piece in zip(tensors.items(), pieces, strict=False)
    }
