"""Convolution, BatchNorm, ReLU and 2x2 max pooling, rearranged for the CPU.

The first block has 4% of the network's arithmetic but the largest activations, and layer by
layer it takes a third of a step. Three facts remove most of its passes over memory:

- The convolution is linear in the image patches, so the batch's mean and variance follow from
  the patches' small covariance matrix, and BatchNorm folds into the weights before the product.
- A pooling window sees a 4x4 patch. One product for each of the kernel's four places in that
  patch gives four contiguous slabs, and pooling is their maximum.
- Positive floats order like their bits, so pooling and ReLU are integer operations, which
  PyTorch runs several times faster than their bf16 counterparts.

The algebra on the small matrices is NumPy's, whose calls cost a fraction of PyTorch's.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64}
_PLACES = [(slice(y, y + 3), slice(x, x + 3)) for y in (0, 1) for x in (0, 1)]


class Patches:
    """A batch as the first block reads it. Nothing in it depends on the weights.

    Each pooling window's 4x4 patch is a row. An added channel is always 1: it carries the bias,
    and gives the Gram matrix a row of plain sums.
    """

    def __init__(self, images: Tensor, dtype: torch.dtype) -> None:
        count, self.channels, height, width = images.shape
        self.windows = (count, height // 2, width // 2)
        padded = torch.zeros(count, height + 2, width + 2, self.channels + 1, dtype=dtype)
        padded[..., -1] = 1
        padded[:, 1:-1, 1:-1, :-1] = images.permute(0, 2, 3, 1)
        image, row, pixel, _ = padded.stride()
        strides = (image, 2 * row, 2 * pixel, row, 1)
        self.rows = padded.as_strided((*self.windows, 4, 4 * pixel), strides).reshape(
            -1, 16 * pixel
        )

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the 3x3 patches, over every pixel of the batch."""
        wide = self._gram().reshape(2 * (4, 4, self.channels + 1)) / (4 * len(self.rows))
        mean = np.sum([wide[0, 0, -1, y, x, :-1] for y, x in _PLACES], 0).ravel()
        square = np.sum([wide[y, x, :-1, y, x, :-1] for y, x in _PLACES], 0).reshape(len(mean), -1)
        return mean, square - np.outer(mean, mean)

    def _gram(self) -> np.ndarray:
        """Precise enough for the variance of an edge filter, which is a small difference."""
        rows = self.rows
        if rows.dtype == torch.bfloat16:
            # The product accumulates in fp32 and is then rounded. A second product that starts
            # from minus the first returns what the rounding lost.
            parts = [rows.T @ rows]
            parts.append(torch.addmm(parts[0], rows.T, rows, beta=-1))
        else:
            parts = [part.T @ part for part in rows.split(4096)]
        return torch.stack(parts).double().numpy().sum(0)


def first_block(patches: Patches, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """`max_pool2d(relu(norm(conv(images))), 2)`."""
    return _FirstBlock.apply(conv.weight, norm.weight, norm.bias, norm, patches)


def normalised_conv(x: Tensor, conv: nn.Conv2d, norm: Any) -> Tensor:
    """`norm(conv(x))`, which in evaluation mode is one convolution."""
    if norm.training:
        return norm(conv(x))
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    weight = conv.weight * scale[:, None, None, None]
    return conv2d(x, weight, norm.bias - norm.running_mean * scale, padding=1)


def relu_pool(x: Tensor) -> Tensor:
    """`max_pool2d(relu(x), 2)` for x of even size."""
    return _ReluPool.apply(x)


def _share_out(gradient: Tensor, top: Tensor, slabs: Any, outs: Any) -> Iterator[Tensor]:
    """Each slab's part of the gradient of `top`, their maximum after ReLU. All are bits.

    Of equal maxima, the first takes the whole gradient.
    """
    left = top.clamp_max(1).mul_(gradient.permute(0, 2, 3, 1).view(top.dtype).reshape(top.shape))
    for slab, out in zip(slabs[:3], outs, strict=False):
        left.sub_(torch.eq(slab, top, out=out).mul_(left))
        yield out
    yield left


def _corners(bits: Tensor) -> list[Tensor]:
    return [bits[:, y::2, x::2] for y in (0, 1) for x in (0, 1)]


class _ReluPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        bits = x.permute(0, 2, 3, 1).contiguous().view(_BITS[x.dtype])
        rows = torch.maximum(bits[:, 0::2], bits[:, 1::2])
        top = torch.maximum(rows[:, :, 0::2], rows[:, :, 1::2]).clamp_min_(0)
        ctx.save_for_backward(bits, top)
        return top.view(x.dtype).permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        bits, top = ctx.saved_tensors
        spread = torch.empty_like(bits)
        outs = _corners(spread)
        *_, last = _share_out(gradient, top, _corners(bits), outs)
        outs[3].copy_(last)
        return spread.view(gradient.dtype).permute(0, 3, 1, 2)


class _FirstBlock(torch.autograd.Function):
    @staticmethod
    @np.errstate(all="ignore")  # an update that diverges is caught as a whole
    def forward(
        ctx: Any, weight: Tensor, gain: Tensor, bias: Tensor, norm: Any, patches: Patches
    ) -> Tensor:
        filters, rows = len(weight), patches.rows
        kernel = weight.numpy(force=True).transpose(2, 3, 1, 0).reshape(-1, filters).astype(float)
        mean, variance = norm.running_mean.numpy(), norm.running_var.numpy()
        ctx.batch = None
        if norm.training:
            centre, covariance = patches.moments
            spread, count = covariance @ kernel, 4 * len(rows)
            batch_mean, batch_variance = centre @ kernel, np.maximum((spread * kernel).sum(0), 0)
            mean += norm.momentum * (batch_mean - mean)
            variance += norm.momentum * (batch_variance * count / (count - 1) - variance)
            norm.num_batches_tracked.add_(1)
            mean, variance, ctx.batch = batch_mean, batch_variance, (centre, spread)
        precision = (variance + norm.eps) ** -0.5
        scale = gain.numpy(force=True) * precision
        ctx.algebra, ctx.dtype = (kernel, mean.copy(), precision, scale), weight.dtype

        placed = np.zeros((4, 4, 4, patches.channels + 1, filters))
        placed[:, 0, 0, -1] = bias.numpy(force=True) - mean * scale
        folded = (kernel * scale).reshape(3, 3, -1, filters)
        for place, (y, x) in enumerate(_PLACES):
            placed[place, y, x, :-1] = folded
        product = rows.new_empty(4, len(rows), filters)
        kernels = torch.from_numpy(placed.reshape(4, -1, filters)).to(rows.dtype)
        for each, slab in zip(kernels, product, strict=True):
            torch.mm(rows, each, out=slab)
        slabs = product.view(_BITS[rows.dtype])
        top = slabs.amax(0).clamp_min_(0)
        ctx.save_for_backward(rows, slabs, top)
        return top.view(rows.dtype).view(*patches.windows, filters).permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, slabs, top = ctx.saved_tensors
        filters = top.shape[1]
        wide = rows.new_empty(4, rows.shape[1], filters)
        shares = _share_out(gradient, top, slabs, 3 * [torch.empty_like(top)])
        for share, out in zip(shares, wide, strict=True):
            torch.mm(rows.T, share.view(rows.dtype), out=out)

        placed = wide.double().numpy().reshape(4, 4, 4, -1, filters)
        of_bias = placed[:, 0, 0, -1].sum(0)
        of_folded = np.sum([placed[n, y, x, :-1] for n, (y, x) in enumerate(_PLACES)], 0)
        kernel, mean, precision, scale = ctx.algebra
        of_folded = of_folded.reshape(kernel.shape)
        of_gain = ((of_folded * kernel).sum(0) - of_bias * mean) * precision
        if ctx.batch:  # the batch's mean and variance depend on the kernel too
            centre, spread = ctx.batch
            of_folded = of_folded - np.outer(centre, of_bias) - spread * (of_gain * precision)
        of_weight = (of_folded * scale).reshape(3, 3, -1, filters).transpose(3, 2, 0, 1)
        found = (torch.from_numpy(each).to(ctx.dtype) for each in (of_weight, of_gain, of_bias))
        return *found, None, None
