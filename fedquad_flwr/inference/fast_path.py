"""Embedding with weights that will not change again, which allows shortcuts that training can't."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from torch.nn.utils import fuse_conv_bn_weights

from fedquad_flwr.evaluation.embed import LARGEST_BATCH, embed
from fedquad_flwr.models.cnn import PaperCNN, Prepared
from fedquad_flwr.models.kernels.cpu_block import Patches, first_block, relu_pool
from fedquad_flwr.models.kernels.winograd import WinogradConv
from fedquad_flwr.models.network import Network

FEW = 16  # images; fewer can't be dealt evenly to the cores


def for_prediction(network: Network) -> Network:
    """A network in evaluation mode that shares the weights, and gives the same within rounding."""
    backbone: Any = network.eval().backbone
    if type(backbone) is PaperCNN and network.mean.is_cpu and not network.bf16:
        return _with(network, "backbone", _FoldedCNN(backbone))
    if network.spec.backbone.startswith("timm/") and _reads_only_class_token(backbone):
        for layer in backbone.blocks.modules():
            if isinstance(layer, nn.Linear):  # the same values, in the order that a CPU reads best
                layer.weight.data = layer.weight.data.T.contiguous().T
        blocks = nn.Sequential(*backbone.blocks[:-1], _ClassTokenBlock(backbone.blocks[-1]))
        return _with(network, "backbone", _with(backbone, "blocks", blocks)).eval()
    return network


@torch.no_grad()
def embed_soon(network: Network, pixels: np.ndarray) -> Tensor:
    """As `embed`, but that the cores share each operation where there are only a few images."""
    if len(pixels) < FEW and pixels[..., 0].size <= 4 * LARGEST_BATCH:
        return network(torch.from_numpy(pixels).to(network.mean.device))
    return embed(network, pixels)


class _FoldedCNN(PaperCNN):
    """BatchNorm is folded into the two large convolutions, which are Winograd's."""

    @torch.no_grad()
    def __init__(self, cnn: Any) -> None:
        nn.Module.__init__(self)
        self.cnn = cnn
        self.second, self.third = (
            WinogradConv(*_folded(conv, norm))
            for conv, norm in ((cnn.conv2, cnn.norm2), (cnn.conv3, cnn.norm3))
        )
        self.eval()

    def maps(self, images: Prepared) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(images, Patches):  # a size that is no multiple of four
            first = max_pool2d(self.cnn.norm1(self.cnn.conv1(images)), 2).relu_()
            second = max_pool2d(self.second(first), 2).relu_()
        else:
            first = first_block(images, self.cnn.conv1, self.cnn.norm1)
            second = relu_pool(self.second(first))
        return first, second, self.third(second).relu_()


def _folded(conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    statistics = (norm.running_mean, norm.running_var, norm.eps)
    return fuse_conv_bn_weights(conv.weight, None, *statistics, norm.weight, norm.bias)


class _ClassTokenBlock(nn.Module):
    """A transformer's last block, whose MLP skips the tokens that nothing reads afterwards."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        first = (tokens + block.ls1(block.attn(block.norm1(tokens))))[:, :1]
        return first + block.ls2(block.mlp(block.norm2(first)))


def _reads_only_class_token(backbone: Any) -> bool:
    from timm.models.vision_transformer import Block, VisionTransformer

    plain = type(backbone) is VisionTransformer and type(backbone.blocks[-1]) is Block
    return plain and backbone.global_pool == "token"


def _with(module: Any, name: str, part: nn.Module) -> Any:
    """A shallow copy with one part replaced."""
    module = copy.copy(module)
    module._modules = module._modules | {name: part}
    return module
