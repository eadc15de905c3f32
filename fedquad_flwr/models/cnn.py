"""The paper's network."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, max_pool2d

from fedquad_flwr.models.kernels.cpu_block import Patches, first_block, normalised_conv, relu_pool
from fedquad_flwr.models.kernels.gpu_block import Fusable, available, block

Prepared = Tensor | Patches | Fusable


class PaperCNN(nn.Module):
    """Three blocks of convolution, BatchNorm and ReLU, with pooling after each."""

    features = 256
    quadrant_features = 4 * (64 + 128 + 256)

    def __init__(self, channels: int, norm: Any = nn.BatchNorm2d) -> None:
        """Under another `norm`, it takes plain images only, and not what `prepare` makes."""
        super().__init__()
        # BatchNorm would cancel a convolution's bias.
        self.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        self.norm1 = norm(64)
        self.conv2 = nn.Conv2d(64, 128, 3, padding=1, bias=False)
        self.norm2 = norm(128)
        self.conv3 = nn.Conv2d(128, self.features, 3, padding=1, bias=False)
        self.norm3 = norm(self.features)

    def forward(self, images: Prepared) -> Tensor:
        x = self.maps(images)[-1]
        # Unlike a mean's, a sum's gradient is never written out at full size.
        return x.sum((2, 3)) / (x.shape[2] * x.shape[3])

    def quadrants(self, images: Prepared) -> Tensor:
        """Every block's output, averaged over each quarter of the image."""
        return torch.cat([adaptive_avg_pool2d(x, 2) for x in self.maps(images)], 1).flatten(1)

    def maps(self, images: Prepared) -> tuple[Tensor, Tensor, Tensor]:
        """What `prepare` makes takes the path that is tuned for its device."""
        if isinstance(images, Fusable):
            first = block(images.images, self.conv1, self.norm1, 2, images.dtype)
            second = block(first, self.conv2, self.norm2, 2, images.dtype)
            return first, second, block(second, self.conv3, self.norm3, 1, images.dtype)
        if not isinstance(images, Patches):
            # ReLU commutes with max pooling, and after it has a quarter of the work.
            first = max_pool2d(self.norm1(self.conv1(images)), 2).relu()
            second = max_pool2d(self.norm2(self.conv2(first)), 2).relu()
            return first, second, self.norm3(self.conv3(second)).relu_()
        first = first_block(images, self.conv1, self.norm1)
        second = relu_pool(normalised_conv(first, self.conv2, self.norm2))
        return first, second, normalised_conv(second, self.conv3, self.norm3).relu_()

    @staticmethod
    def prepare(images: Tensor, bf16: bool) -> Prepared:
        exported = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if exported or images.requires_grad or images.shape[2] % 4 or images.shape[3] % 4:
            return images
        dtype = torch.bfloat16 if bf16 else images.dtype
        if images.is_cpu:
            return Patches(images, dtype)
        fusable = images.is_cuda and images.dtype == torch.float32 and available(images.device)
        return Fusable(images, dtype) if fusable else images
