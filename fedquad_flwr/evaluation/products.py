"""The fp32 matrix product that scoring spends its time in."""

import torch
from torch import Tensor


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`. On AMD cores oneDNN's is twice as fast as PyTorch's default."""
    if rows.is_cpu and torch.backends.mkldnn.is_available():
        # A weight with gaps between its rows would get oneDNN's very slow reference code.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return torch.nn.functional.linear(rows, weight, bias)
