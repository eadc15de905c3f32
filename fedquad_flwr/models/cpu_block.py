"""Convolution, BatchNorm, ReLU and 2x2 max pooling, rearranged for the CPU.

The first block has 4% of the network's arithmetic but the largest activations, and layer by
layer it takes a third of a step. Three facts remove most of its passes over memory:

- The convolution is linear in the image patches, so the batch's mean and variance follow from
  the patches' small Gram matrix, and BatchNorm folds into the weights before the product.
- A pooling window sees a 4x4 patch. One product for each of the kernel's four places in that
  patch gives four contiguous slabs, and pooling is their maximum.
- Positive floats order like their bits, so pooling and ReLU are integer operations, which
  PyTorch runs several times faster than their bf16 counterparts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64}
_PLACES = [(slice(y, y + 3), slice(x, x + 3)) for y in (0, 1) for x in (0, 1)]


def first_block(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """`max_pool2d(relu(norm(conv(images))), 2)` for images of even size that need no gradient."""
    count, channels, height, width = images.shape
    one = channels  # the first tap of the channel that `_patches` adds
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else images.dtype
    with torch.autocast("cpu", enabled=False):
        patches = _patches(images, dtype)
        weight = pad(conv.weight.permute(0, 2, 3, 1), (0, 1)).flatten(1)
        if norm.training:
            mean, variance = _batch_statistics(patches, one, weight, norm)
        else:
            mean, variance = norm.running_mean, norm.running_var  # type: ignore[assignment]
        scale, shift = _affine(norm, mean, variance)
        bias = pad(shift[:, None], (one, weight.shape[1] - one - 1))
        pooled = _PooledProduct.apply(patches, weight * scale[:, None] + bias)
    return pooled.view(count, height // 2, width // 2, -1).permute(0, 3, 1, 2)


def folded_conv(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """`norm(conv(x))` in evaluation mode, as one convolution."""
    scale, shift = _affine(norm, norm.running_mean, norm.running_var)
    return conv2d(x, conv.weight * scale[:, None, None, None], shift, padding=1)


def relu_pool(x: Tensor) -> Tensor:
    """`max_pool2d(relu(x), 2)` for x of even size, with no gradient."""
    bits = x.permute(0, 2, 3, 1).view(_BITS[x.dtype])
    rows = torch.maximum(bits[:, 0::2], bits[:, 1::2])
    top = torch.maximum(rows[:, :, 0::2], rows[:, :, 1::2])
    return top.clamp_min_(0).view(x.dtype).permute(0, 3, 1, 2)


def _affine(norm: nn.BatchNorm2d, mean: Any, variance: Any) -> tuple[Tensor, Tensor]:
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return scale, norm.bias - mean * scale


def _patches(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Each pooling window's 4x4 patch as a row, with an added channel that is always 1.

    That channel carries the bias, and gives the Gram matrix a row of plain sums.
    """
    count, channels, height, width = images.shape
    padded = torch.zeros(count, height + 2, width + 2, channels + 1, dtype=dtype)
    padded[..., channels] = 1
    padded[:, 1:-1, 1:-1, :channels] = images.permute(0, 2, 3, 1)
    image, row, pixel, _ = padded.stride()
    windows = padded.as_strided(
        (count, height // 2, width // 2, 4, 4 * pixel), (image, 2 * row, 2 * pixel, row, 1)
    )
    return windows.reshape(-1, 16 * pixel)


def _batch_statistics(
    patches: Tensor, one: int, weight: Tensor, norm: nn.BatchNorm2d
) -> tuple[Tensor, Tensor]:
    """The mean and variance of the convolution's output. Updates the running statistics."""
    count = 4 * len(patches)
    wide = _gram(patches).view(4, 4, one + 1, 4, 4, one + 1)
    gram = torch.stack([wide[y, x, :, y, x] for y, x in _PLACES]).sum(0) / count
    gram = gram.view(weight.shape[1], -1)
    centre = gram[one]
    covariance = torch.addr(gram, centre, centre, alpha=-1).to(weight.dtype)
    mean = weight @ centre.to(weight.dtype)
    variance = ((weight @ covariance) * weight).sum(1).clamp_min(0)
    buffers: Any = norm
    with torch.no_grad():
        buffers.running_mean.lerp_(mean, norm.momentum)
        buffers.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        buffers.num_batches_tracked.add_(1)
    return mean, variance


def _gram(patches: Tensor) -> Tensor:
    """The sum of the patches' outer products, precise enough for an edge filter's variance."""
    if patches.dtype != torch.bfloat16:
        return sum((part.T @ part).double() for part in patches.split(4096))  # type: ignore[return-value]
    # The product accumulates in fp32 and is then rounded to bf16. A second product that starts
    # from minus the first returns what the rounding lost.
    rounded = patches.T @ patches
    return rounded.double() + torch.addmm(rounded, patches.T, patches, beta=-1)


class _PooledProduct(torch.autograd.Function):
    """ReLU of the maximum, over the kernel's four places, of its product with each patch."""

    @staticmethod
    def forward(ctx: Any, patches: Tensor, weight: Tensor) -> Tensor:
        filters = len(weight)
        placed = patches.new_zeros(4, 4, 4, patches.shape[1] // 16, filters)
        product = patches.new_empty(4, len(patches), filters)
        for (y, x), kernel, slab in zip(_PLACES, placed, product, strict=True):
            kernel[y, x] = weight.T.reshape(3, 3, -1, filters)
            torch.mm(patches, kernel.view(-1, filters), out=slab)
        slabs = product.view(_BITS[product.dtype])
        pooled = slabs.amax(0).clamp_min_(0).view(product.dtype)
        ctx.save_for_backward(patches, slabs, pooled)
        ctx.dtype = weight.dtype
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        patches, slabs, pooled = ctx.saved_tensors
        top = pooled.view(slabs.dtype)
        left = top.clamp_max(1).mul_(gradient.contiguous().view(slabs.dtype))
        filters = top.shape[1]
        total = torch.zeros(filters, 3, 3, patches.shape[1] // 16, dtype=ctx.dtype)
        for place, (y, x) in enumerate(_PLACES):
            share = left
            if place < 3:  # of equal maxima, the first takes the whole gradient
                share = torch.eq(slabs[place], top, out=torch.empty_like(top)).mul_(left)
                left.sub_(share)
            total += (share.view(patches.dtype).T @ patches).view(filters, 4, 4, -1)[:, y, x]
        return None, total.flatten(1)
