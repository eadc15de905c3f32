"""Convolution, BatchNorm, ReLU and max pooling, fused for CUDA.

Layer by layer, a step spends most of its time moving activations through memory. Here BatchNorm,
ReLU and pooling read them twice each way, and the first convolution, which is cheap to compute and
has the largest output, is computed again wherever it is needed.
"""

import logging
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

MOST_INPUTS = 3  # channels of a convolution that the kernels compute themselves
MOST_PROGRAMS = 128  # of a kernel that sums: about one for each multiprocessor
TILE = 2048  # values that a program works on at a time
FIRST = {"BLOCK": 64, "num_stages": 1}  # prefetching patches costs more room than it saves time


class Fusable(NamedTuple):
    """Images that are to take this path, and the type of its arithmetic."""

    images: Tensor
    dtype: torch.dtype


def block(
    x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, pool: int, dtype: torch.dtype
) -> Tensor:
    """`max_pool2d(relu(norm(conv(x))), pool)`, for sides that `pool` divides."""
    source = (x, conv.weight) if conv.in_channels <= MOST_INPUTS else (conv(x), None)
    return _Block.apply(*source, norm.weight, norm.bias, norm, pool, dtype, torch.is_grad_enabled())


def available(device: torch.device) -> bool:
    """Triton launches on the current device, wherever its tensors are."""
    return device.index == torch.cuda.current_device() and _supported(device)


@cache
def _supported(device: torch.device) -> bool:
    """The kernels need Ampere or later, and Triton, which needs Linux and a C compiler."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_device()  # builds Triton's launcher
    except Exception as error:
        log.warning("Triton cannot run here, so the GPU trains layer by layer: %s", error)
        return False
    return True


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, gain: Tensor, bias: Tensor, norm: Any,
        pool: int, dtype: torch.dtype, with_gradient: bool,
    ) -> Tensor:  # fmt: skip
        from fedquad_flwr.models.kernels import triton_kernels as kernels

        (count, inputs, height, width), channels = x.shape, len(gain)
        shape = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels, "POOL": pool}
        if weight is None:
            shape |= {"INPUTS": 0, "BLOCK": TILE // channels}
        else:
            shape |= {"INPUTS": inputs} | FIRST
        pixels, tile = count * height * width, shape["BLOCK"]
        windows, programs = pixels // pool**2, min(-(-pixels // tile), MOST_PROGRAMS)
        source = (_channels_last(x), gain if weight is None else _channels_last(weight), windows)
        out = x.new_empty(count, height // pool, width // pool, channels, dtype=dtype)
        parts, statistics = gain.new_empty(programs, 2, channels), gain.new_empty(4, channels)
        if norm.training:
            kernels.moments[programs,](*source, out, parts, **shape)
        kernels.settle[channels // 8,](
            parts, programs, pixels, gain, bias, norm.running_mean, norm.running_var,
            norm.num_batches_tracked, float(norm.momentum), norm.eps, statistics,
            channels, norm.training, MOST_PROGRAMS, 8,
        )  # fmt: skip
        winners = standard = None
        if with_gradient:
            winners, standard = torch.empty_like(out, dtype=torch.int8), torch.empty_like(out)
        kernels.pooled[-(-windows // tile),](*source, statistics, out, winners, standard, **shape)
        ctx.save_for_backward(*source[:2], statistics, winners, standard)
        ctx.launch = (windows, programs, shape, norm.training / pixels)
        return out.permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from fedquad_flwr.models.kernels import triton_kernels as kernels

        x, weight, statistics, winners, standard = ctx.saved_tensors
        windows, programs, shape, share = ctx.launch
        of_out, channels = _channels_last(gradient), shape["CHANNELS"]
        parts = statistics.new_empty(programs, 2, channels)
        kernels.norm_gradient[programs,](
            of_out, winners, standard, windows, parts, channels, TILE // channels
        )
        of_bias, of_gain = of_norm = parts.sum(0)
        convolves = shape["INPUTS"] > 0
        result = weight.new_empty(programs, *weight.shape) if convolves else torch.empty_like(x)
        kernels.input_gradient[programs,](
            x, weight, windows, statistics, of_out, winners, of_norm, share, result, **shape
        )
        if convolves:
            return None, result.sum(0).permute(0, 3, 1, 2), of_gain, of_bias, None, None, None, None
        return result.permute(0, 3, 1, 2), None, of_gain, of_bias, None, None, None, None
