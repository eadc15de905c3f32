import pytest
import torch
from torch import nn

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.backbones import build_backbone, fitted_size, pretrained_normalisation
from fedquad_flwr.models.spec import ModelSpec


def build(name, size=8, channels=3, **more):
    spec = ModelSpec(name, 8, True, False, ("a", "b"), size, channels, (), (), **more)
    return build_backbone(spec, pretrained=False)


@pytest.mark.parametrize(
    ("name", "size", "channels"),
    [
        ("resnet18", 4, 1),
        ("resnet18_gn", 65, 5),
        ("timm/test_resnet", 16, 1),
        ("timm/test_vit", 32, 4),
    ],
)
def test_any_size_and_channels_give_a_vector(name, size, channels):
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    backbone, features = build(name, size, channels)
    assert backbone(torch.randn(2, channels, size, size)).shape == (2, features)


def seen(backbone, size):
    """The pixels that the features depend on."""
    torch.manual_seed(0)
    images = torch.randn(8, 3, size, size, requires_grad=True)
    features = backbone.eval()(images)
    (features * torch.randn_like(features)).sum().backward()
    return images.grad.abs().sum((0, 1)) > 0


@pytest.mark.parametrize(
    ("name", "size", "fitted"),
    [
        ("cnn", 7, None),
        ("resnet18_gn", 67, None),
        ("timm/test_efficientnet", 27, None),
        ("timm/test_vit", 8, 16),
        ("timm/vit_tiny_patch16_224", 28, 32),
        ("timm/test_vit", 48, None),
        ("timm/test_convnext", 50, 64),
    ],
)
def test_every_part_of_the_image_reaches_the_backbone(name, size, fitted):
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    assert fitted_size(name, size, 3) == fitted
    assert seen(build(name, size, backbone_size=fitted)[0], size).all()


def test_a_stored_model_without_a_fitted_size_sees_what_it_was_trained_on():
    pytest.importorskip("timm")
    assert seen(build("timm/vit_tiny_patch16_224", 28)[0], 28).sum() == 16 * 16


def test_the_small_resnet_is_the_usual_one_for_cifar():
    backbone, _ = build("resnet18_gn", 32)
    assert sum(each.numel() for each in backbone.parameters()) == 11_173_962 - 5130  # less its head
    assert not any(isinstance(m, nn.BatchNorm2d | nn.MaxPool2d) for m in backbone.modules())


@pytest.mark.parametrize(
    "name",
    ["resnet", "timm/absent", "timm/resnet18.x", "timm/hf-hub:a/b", "timm/local-dir:resnet18.a"],
)
def test_only_registered_names_reach_timm(name, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", None)
    with pytest.raises(FedQuadError, match=r"is no backbone|timm has no"):
        build(name)


def test_a_pretrained_backbone_brings_its_normalisation():
    pytest.importorskip("timm")
    assert pretrained_normalisation("resnet18", 3) is None
    mean, std = pretrained_normalisation("timm/resnet18.a1_in1k", 3)
    assert mean + std == pytest.approx((123.675, 116.28, 103.53, 58.395, 57.12, 57.375))
    assert pretrained_normalisation("timm/resnet18.a1_in1k", 1)[0] == pytest.approx((114.495,))
