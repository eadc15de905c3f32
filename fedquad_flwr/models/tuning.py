"""A vision transformer cut in two: a frozen trunk, and its last blocks, which are trained."""

from typing import Any

from torch import Tensor

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.spec import ModelSpec


def freeze_trunk(backbone: Any, spec: ModelSpec) -> None:
    """Leave only the last `spec.tuned_blocks` blocks and the final norm to be trained."""
    if not spec.backbone.startswith("timm/") or not _is_plain_transformer(backbone):
        raise FedQuadError(
            f"model.tuned_blocks is for timm's plain vision transformers, and {spec.backbone} is "
            "not one: name its frozen layers with method.parameters.frozen"
        )
    if spec.tuned_blocks > len(backbone.blocks):
        raise FedQuadError(f"model.tuned_blocks: {spec.backbone} has {len(backbone.blocks)} blocks")
    tuned = tuned_layers(backbone, spec.tuned_blocks)
    for name, parameter in backbone.named_parameters():
        parameter.requires_grad_(name.startswith(tuned))


def tuned_layers(backbone: Any, count: int) -> tuple[str, ...]:
    """How the names of the trained tensors begin."""
    depth = len(backbone.blocks)
    return (*(f"blocks.{number}." for number in range(depth - count, depth)), "norm.", "fc_norm.")


def trunk(backbone: Any, count: int, images: Tensor) -> Tensor:
    """The tokens that enter the last `count` blocks, as in timm's `forward_features`."""
    tokens = backbone.norm_pre(backbone._pos_embed(backbone.patch_embed(images)))
    return backbone.blocks[:-count](tokens)


def top(backbone: Any, count: int, tokens: Tensor) -> Tensor:
    """The backbone's features, from the tokens that `trunk` gave."""
    return backbone.forward_head(backbone.norm(backbone.blocks[-count:](tokens)))


def _is_plain_transformer(backbone: Any) -> bool:
    from timm.models.vision_transformer import VisionTransformer

    return type(backbone) is VisionTransformer
