"""Noticing a layer whose patches or strides leave out the edge of its input."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class EdgeDropped(Exception):
    pass


class WholeImage(TorchDispatchMode):
    """While it is on, such a layer raises EdgeDropped, be it a module or a function."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.convolution, aten.max_pool2d_with_indices, aten.avg_pool2d):
            given = {each.name: each.default_value for each in op._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            output = result[0] if isinstance(result, tuple) else result
            if output.ndim == 4 and _drops_edge(given, args[0].shape[-1], output.shape[-1]):
                raise EdgeDropped
        return result


def _drops_edge(given: dict[str, Any], width: int, windows: int) -> bool:
    """`given` holds the arguments of a convolution or a pooling, by name."""
    kernel = given["weight"].shape[-1] if "weight" in given else given["kernel_size"][-1]
    stride = (given["stride"] or [kernel])[-1]
    reach = given.get("dilation", [1])[-1] * (kernel - 1) + 1
    if given.get("transposed") or reach < stride:  # a shortcut, beside a path that sees it all
        return False
    return (windows - 1) * stride + reach - given["padding"][-1] < width
