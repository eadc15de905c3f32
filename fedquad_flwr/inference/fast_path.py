"""Embedding with weights that will not change again, which allows shortcuts that training can't."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from fedquad_flwr.evaluation.embed import LARGEST_BATCH, embed
from fedquad_flwr.models.cnn import PaperCNN, Prepared
from fedquad_flwr.models.kernels.cpu_block import relu_pool
from fedquad_flwr.models.kernels.winograd import WinogradConv
from fedquad_flwr.models.network import Network

PACKED_FOR = 512  # rows in a product, about as many as a batch has tokens
FEW = 16  # images; fewer can't be dealt evenly to the cores


def for_prediction(network: Network) -> Network:
    """A network in evaluation mode that shares the weights, and gives the same within rounding."""
    backbone: Any = network.eval().backbone
    on_onednn = network.mean.is_cpu and not network.bf16 and torch.backends.mkldnn.is_available()
    if network.spec.backbone == "cnn" and on_onednn:
        return _with(network, "backbone", _FoldedCNN(backbone))
    if not network.spec.backbone.startswith("timm/"):
        return network
    if _reads_only_class_token(backbone):
        blocks = nn.Sequential(*backbone.blocks[:-1], _ClassTokenBlock(backbone.blocks[-1]))
        backbone = _with(backbone, "blocks", blocks)
    if on_onednn:
        backbone = _with_packed_layers(backbone)
    return _with(network, "backbone", backbone).eval()


@torch.no_grad()
def embed_soon(network: Network, pixels: np.ndarray) -> Tensor:
    """As `embed`, but that the cores share each operation where there are only a few images."""
    if len(pixels) < FEW and pixels[..., 0].size <= 4 * LARGEST_BATCH:
        return network(torch.from_numpy(pixels).to(network.mean.device))
    return embed(network, pixels)


class _FoldedCNN(PaperCNN):
    """BatchNorm is folded into the convolutions, and the two large ones are Winograd's."""

    @torch.no_grad()
    def __init__(self, cnn: Any) -> None:
        nn.Module.__init__(self)
        self.first = _folded(cnn.conv1, cnn.norm1)
        self.second = WinogradConv(*_folded(cnn.conv2, cnn.norm2), pool=True)
        self.third = WinogradConv(*_folded(cnn.conv3, cnn.norm3), pool=False)
        self.eval()

    @staticmethod
    def prepare(images: Tensor, bf16: bool) -> Tensor:
        return images

    def maps(self, images: Prepared) -> tuple[Tensor, Tensor, Tensor]:
        wide = torch.ops.mkldnn._convolution_pointwise(
            images, *self.first, [1, 1], [1, 1], [1, 1], 1, "none", [], ""
        )
        height, width = (side - side % 2 for side in wide.shape[2:])
        first = relu_pool(wide[:, :, :height, :width])
        second = self.second(first).relu_()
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


class _PackedLinear(nn.Module):
    """A linear layer on oneDNN, with its weights in the order that the CPU reads best."""

    def __init__(self, layer: nn.Linear, gelu: bool = False) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), PACKED_FOR)
        self.offset = None if layer.bias is None else layer.bias.detach()
        self.then: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            rows.contiguous(), self.packed, self.offset, *self.then
        )


def _with_packed_layers(module: Any) -> Any:
    """A copy with the layers of timm's plain attention and MLP packed. Others may read weights."""
    from timm.layers import Attention, Mlp

    module = copy.copy(module)
    parts = {name: _with_packed_layers(part) for name, part in module.named_children()}
    if type(module) in (Attention, Mlp):
        gelu = (
            type(module) is Mlp and type(module.act) is nn.GELU and module.act.approximate == "none"
        )
        for name, part in module._modules.items():
            if type(part) is nn.Linear:
                parts[name] = _PackedLinear(part, gelu and name == "fc1")
        if gelu and isinstance(parts["fc1"], _PackedLinear):
            parts["act"] = nn.Identity()
    module._modules = module._modules | parts
    return module


def _reads_only_class_token(backbone: Any) -> bool:
    from timm.models.vision_transformer import Block, VisionTransformer

    plain = type(backbone) is VisionTransformer and type(backbone.blocks[-1]) is Block
    return plain and backbone.global_pool == "token"


def _with(module: Any, name: str, part: nn.Module) -> Any:
    """A shallow copy with one part replaced."""
    module = copy.copy(module)
    module._modules = module._modules | {name: part}
    return module
