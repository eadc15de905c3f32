"""Backbones by name. Each maps normalised images to one feature vector an image."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from fedquad_flwr.config.limits import MAX_SIZE
from fedquad_flwr.config.schema import check_shape
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models import weights
from fedquad_flwr.models.cnn import PaperCNN
from fedquad_flwr.models.global_generator import seeded
from fedquad_flwr.models.own_backbone import own_backbone
from fedquad_flwr.models.scattering import Scattering
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.models.windows import EdgeDropped, WholeImage
from fedquad_flwr.seeds import generator

SMALL_STEM_UP_TO = 64  # pixels a side; ImageNet's stem would leave these 16 x 16 at most
NORM_GROUPS = 32
STRIDES = (2, 4, 7, 8, 14, 16, 28, 32, 56, 64, 128)  # the usual patches, and products of strides
WRONG_SIZE = (RuntimeError, AssertionError, ValueError, IndexError, ZeroDivisionError)  # from timm


def build_backbone(spec: ModelSpec, pretrained: bool) -> tuple[nn.Module, int]:
    """The backbone and the width of its output. `pretrained=False` downloads nothing."""
    if spec.backbone == "cnn":
        return PaperCNN(spec.channels), PaperCNN.features
    if spec.backbone == "cnn_gn":
        return PaperCNN(spec.channels, partial(nn.GroupNorm, NORM_GROUPS)), PaperCNN.features
    if spec.backbone == "scattering":
        fixed = Scattering(spec.channels, spec.size)
        return fixed, fixed.features
    if spec.backbone == "resnet18":
        return _resnet18(spec, nn.BatchNorm2d)
    if spec.backbone == "resnet18_gn":
        return _resnet18(spec, partial(nn.GroupNorm, NORM_GROUPS))
    if spec.backbone.startswith("timm/"):
        return _timm_backbone(spec, pretrained)
    if spec.own_backbone:
        return own_backbone(spec)
    raise FedQuadError(
        f"{spec.backbone!r} is no backbone: cnn, cnn_gn, resnet18, resnet18_gn, scattering, "
        "timm/NAME or MODULE.CLASS"
    )


def feature_count(spec: ModelSpec) -> int:
    """The width of the backbone's output."""
    if spec.backbone.startswith("timm/"):
        fitted, features = _trial(spec.backbone, spec.size, spec.channels)
        if features and fitted == spec.backbone_size:  # which spares building it again
            return features
    with seeded(generator(0, "trial")):
        return build_backbone(spec, pretrained=False)[1]


def pretrained_normalisation(
    backbone: str, channels: int
) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """The mean and deviation, from 0 to 255, that a pretrained backbone expects; else None."""
    if not backbone.startswith("timm/"):
        return None
    settings = _timm_settings(backbone)

    def per_channel(values: tuple[float, ...]) -> tuple[float, ...]:
        fitted = values if len(values) == channels else [fmean(values)] * channels
        return tuple(255 * value for value in fitted)

    return per_channel(settings.mean), per_channel(settings.std)


def find_weights(backbone: str, file: str | None) -> str | None:
    """The SHA-256 of a pretrained backbone's weights: those in `file`, or else the hub's.

    None for any other backbone, and for the few whose weights timm keeps in another way.
    """
    if not backbone.startswith("timm/"):
        return None
    if file:
        return weights.from_file(file)
    settings = _timm_settings(backbone)
    on_the_hub = settings.hf_hub_id and not settings.hf_hub_filename
    return weights.from_hub(settings.hf_hub_id) if on_the_hub else None


def require_weights(backbone: str, digest: str | None, file: str | None) -> None:
    """Find this machine's copy of the weights that a run began with."""
    if digest and (found := find_weights(backbone, file)) != digest:
        raise weights.OtherWeights(
            f"its weights of {backbone} (SHA-256 {found!s:.12}) are not the run's ({digest!s:.12})"
        )


def fitted_size(backbone: str, size: int, channels: int) -> int | None:
    """The side to enlarge images to, if at their own the backbone would fail or miss a part.

    Our own backbones pad their input, and see all of it at any size.
    """
    return _trial(backbone, size, channels)[0] if backbone.startswith("timm/") else None


@cache
def _trial(backbone: str, size: int, channels: int) -> tuple[int | None, int | None]:
    """`fitted_size`, and the count of features if the trial has shown it."""
    settings = _timm_settings(backbone)
    native = settings.input_size[-1]
    sides = {stride * math.ceil(size / stride) for stride in (1, *STRIDES)}
    sides |= {side for side in range(native % 32, max(native, size + 31) + 1, 32) if side >= size}
    sides.add(native * math.ceil(size / native))
    model, runs = None, []
    for side in sorted(sides):
        with suppress(FedQuadError, *WRONG_SIZE), seeded(generator(0, "trial")):
            if model is None or settings.fixed_input_size:
                model = _create(backbone, side, channels, pretrained=False)
            try:
                with WholeImage():
                    features = _features(model, side, channels)
                return None if side == size else side, features
            except EdgeDropped:
                runs.append(side)
    # Some networks trim a rim at every size, and were pretrained so.
    return next((side for side in runs if side >= native and side != size), None), None


def _resnet18(spec: ModelSpec, norm: Any) -> tuple[nn.Module, int]:
    from torchvision.models import resnet18

    model = resnet18(norm_layer=norm)
    small = spec.size <= SMALL_STEM_UP_TO
    kernel, stride = (3, 1) if small else (7, 2)
    model.conv1 = nn.Conv2d(spec.channels, 64, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    if small:
        model.maxpool = nn.Identity()
    features, model.fc = model.fc.in_features, nn.Identity()
    return model, features


def _timm_settings(backbone: str) -> Any:
    """timm's own record of a model. A name may come from a stranger's model file, so it must be
    in timm's registry: timm would follow "hf-hub:" and "local-dir:" to wherever they point."""
    import timm

    name = backbone.removeprefix("timm/")
    unknown = f"model.backbone: timm has no {name!r}; timm.list_pretrained() gives the names"
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise FedQuadError(unknown)
    try:
        return timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise FedQuadError(unknown) from error


def _timm_backbone(spec: ModelSpec, pretrained: bool) -> tuple[nn.Module, int]:
    side = spec.backbone_size or spec.size
    check_shape(spec.size, spec.channels)  # before an image of that shape is made below
    if not spec.size <= side <= 2 * MAX_SIZE:
        raise FedQuadError(f"{spec.backbone} can't enlarge images of {spec.size} pixels to {side}")
    file = weights.path_of(spec.weights) if pretrained and spec.weights else None
    model = _create(spec.backbone, side, spec.channels, pretrained, file)
    try:
        features = _features(model, side, spec.channels)
    except WRONG_SIZE as error:
        raise FedQuadError(
            f"{spec.backbone} can't take images of {spec.size} pixels: set"
            f" data.size={_timm_settings(spec.backbone).input_size[-1]}"
        ) from error
    if side != spec.size:  # a hook, so that the weights keep timm's names
        first: Any = getattr(model, "patch_embed", model) if spec.tuned_blocks else model
        first.register_forward_pre_hook(partial(_enlarged, side))
    return model.train(), features


def _create(
    backbone: str, side: int, channels: int, pretrained: bool, file: Path | None = None
) -> nn.Module:
    settings = _timm_settings(backbone)
    import timm

    # A transformer's position embedding is made for one size, and timm resamples it.
    options: dict[str, Any] = {"img_size": side} if settings.fixed_input_size else {}
    name = backbone.removeprefix("timm/")
    create = partial(
        timm.create_model, name, pretrained, num_classes=0, in_chans=channels, **options
    )
    try:
        return _from_file(create, file) if file else create()
    except Exception as error:  # the errors of downloading and of loading share no type
        cause, source = str(error).strip().partition("\n")[0], f" from {file}" if file else ""
        raise FedQuadError(f"model.backbone: can't load {backbone}{source} ({cause})") from error


def _from_file(create: Callable[..., nn.Module], file: Path) -> nn.Module:
    """The file is read here, since timm would unpickle one that has another ending."""
    from safetensors.torch import load_file

    if not (tensors := load_file(file)):  # timm would take that for no file, and download one
        raise ValueError("it holds no tensors")
    model = create(pretrained_cfg_overlay={"state_dict": dict(tensors)})
    # timm renames some tensors, and silently leaves random those that it doesn't find.
    if doubted := sorted(dict(model.named_parameters()).keys() - tensors.keys()):
        with seeded(generator(0, "trial")):
            other = create(pretrained_cfg_overlay={"state_dict": dict(tensors)})
        for name in doubted:
            if not model.get_parameter(name).equal(other.get_parameter(name)):
                raise ValueError(f"it has no {name}")
    return model


@torch.no_grad()
def _features(model: nn.Module, side: int, channels: int) -> int:
    return model.eval()(torch.zeros(1, channels, side, side)).shape[1]


def _enlarged(side: int, model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return nn.functional.interpolate(inputs[0], (side, side), mode="bilinear")
