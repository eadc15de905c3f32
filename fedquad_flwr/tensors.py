"""Named tensors: what messages carry and checkpoints hold."""

from torch import Tensor

Tensors = dict[str, Tensor]


def nest(prefix: object, tensors: Tensors) -> Tensors:
    """The same tensors, named `prefix/name`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: object, tensors: Tensors) -> Tensors:
    """The inverse of `nest`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def moved(tensors: Tensors, device: str) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def size_in_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
