"""Backbones by name. Each maps normalised images to one feature vector an image."""

from torch import nn

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.cnn import PaperCNN
from fedquad_flwr.models.spec import ModelSpec


def build_backbone(spec: ModelSpec, pretrained: bool) -> tuple[nn.Module, int]:
    """The backbone and the width of its output. `pretrained=False` downloads nothing."""
    if spec.backbone == "cnn":
        return PaperCNN(spec.channels), PaperCNN.features
    raise FedQuadError(f"model.backbone: unknown backbone {spec.backbone!r}")
