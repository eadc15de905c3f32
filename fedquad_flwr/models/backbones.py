"""Backbones by name. Each maps normalised images to one feature vector an image."""

import re
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn

from fedquad_flwr.data.limits import check_shape
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.cnn import PaperCNN
from fedquad_flwr.models.spec import ModelSpec

SMALL_STEM_UP_TO = 64  # pixels a side; ImageNet's stem would leave these 16 x 16 at most
NORM_GROUPS = 32


def build_backbone(spec: ModelSpec, pretrained: bool) -> tuple[nn.Module, int]:
    """The backbone and the width of its output. `pretrained=False` downloads nothing."""
    if spec.backbone == "cnn":
        return PaperCNN(spec.channels), PaperCNN.features
    if spec.backbone == "resnet18":
        return _resnet18(spec, nn.BatchNorm2d)
    if spec.backbone == "resnet18_gn":
        return _resnet18(spec, partial(nn.GroupNorm, NORM_GROUPS))
    if spec.backbone.startswith("timm/"):
        return _timm_backbone(spec, pretrained)
    raise FedQuadError(
        f"model.backbone: {spec.backbone!r} is not cnn, resnet18, resnet18_gn or timm/NAME"
    )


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
    try:
        import timm
    except ImportError as error:
        raise FedQuadError(f"{backbone} needs the timm extra: pip install timm") from error

    name = backbone.removeprefix("timm/")
    unknown = f"model.backbone: timm has no {name!r}; timm.list_pretrained() gives the names"
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise FedQuadError(unknown)
    try:
        return timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise FedQuadError(unknown) from error


def _timm_backbone(spec: ModelSpec, pretrained: bool) -> tuple[nn.Module, int]:
    check_shape(spec.size, spec.channels)  # before an image of that shape is made below
    settings = _timm_settings(spec.backbone)
    import timm

    # A transformer's position embedding is made for one size, and timm resamples it.
    sized: dict[str, Any] = {"img_size": spec.size} if settings.fixed_input_size else {}
    try:
        model = timm.create_model(
            spec.backbone.removeprefix("timm/"),
            pretrained=pretrained,
            num_classes=0,
            in_chans=spec.channels,
            **sized,
        )
    except Exception as error:  # the download's errors share no type
        cause = str(error).strip().partition("\n")[0]
        raise FedQuadError(f"model.backbone: can't load {spec.backbone} ({cause})") from error
    try:
        with torch.no_grad():
            features = model.eval()(torch.zeros(1, spec.channels, spec.size, spec.size)).shape[1]
    except (RuntimeError, AssertionError, ValueError) as error:
        raise FedQuadError(
            f"{spec.backbone} can't take images of {spec.size} pixels: set"
            f" data.size={settings.input_size[-1]}"
        ) from error
    return model.train(), features
