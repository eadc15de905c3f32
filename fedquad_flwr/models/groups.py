"""Which of a network's tensors are shared with the server, local to a client, or frozen."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from fedquad_flwr.tensors import Tensors


def layers(network: nn.Module, patterns: Iterable[str]) -> list[nn.Module]:
    """The modules that a pattern fits: by name, or by the name of their class or of a base.

    So `BatchNorm` fits every kind, whose base is PyTorch's `_BatchNorm`.
    """
    return [
        module
        for pattern in patterns
        for name, module in network.named_modules(remove_duplicate=False)
        if name and any(fnmatchcase(each, pattern) for each in (name, *_kinds(module)))
    ]


def changing_tensors(
    network: nn.Module, local: Iterable[nn.Module], frozen: Iterable[nn.Module]
) -> tuple[Tensors, Tensors]:
    """What training may change: the shared tensors and the local ones. A tied one is listed once.

    The rest is frozen. Every client builds that from the seed, so it never travels.
    """
    kept, skipped = _identities(local), _identities(frozen)
    groups: tuple[Tensors, Tensors] = ({}, {})
    for name, tensor in network.state_dict(keep_vars=True).items():
        if id(tensor) not in skipped and not _is_constant(name, tensor):
            groups[id(tensor) in kept][name] = tensor
        skipped.add(id(tensor))
    return groups


def trained_parameters(
    network: nn.Module, only: Iterable[str] | None, fixed: Iterable[str] | None
) -> list[nn.Parameter]:
    """Those of the layers that `only` fits, or of all, less those of the `fixed` layers."""
    chosen = _identities(layers(network, only) if only else [network])
    chosen -= _identities(layers(network, fixed or ()))
    return [each for each in network.parameters() if each.requires_grad and id(each) in chosen]


def _kinds(module: nn.Module) -> list[str]:
    return [kind.__name__.lstrip("_") for kind in type(module).__mro__]


def _identities(modules: Iterable[nn.Module]) -> set[int]:
    return {id(each) for module in modules for each in module.state_dict(keep_vars=True).values()}


def _is_constant(name: str, tensor: Tensor) -> bool:
    """A buffer that an average in fp32 would spoil, such as a mask of -inf, is taken for one."""
    if isinstance(tensor, nn.Parameter):
        return not tensor.requires_grad
    if name.endswith("num_batches_tracked"):
        return False
    limit = 2**25 if tensor.is_floating_point() else 2**20
    return tensor.is_complex() or not (tensor.to(torch.float64).abs() < limit).all()
