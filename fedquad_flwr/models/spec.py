"""All that it takes to rebuild a network and to feed it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelSpec:
    backbone: str
    embedding: int
    head: bool
    frozen: bool
    classes: tuple[str, ...]
    size: int
    channels: int
    mean: tuple[float, ...]  # per channel, on the scale of 0 to 255
    std: tuple[float, ...]
    readout: str = "none"  # else the classifier was solved from `Network.read_out`
    range: tuple[float, ...] | None = None  # the stored values that are black and white
    temperature: float | None = None  # divides the logits; None: not calibrated
    backbone_size: int | None = None  # images are enlarged to this, which the backbone takes whole
    power: float = 1.0  # each logit's distance from the largest is raised to it, to calibrate
    local_layers: tuple[str, ...] = ()  # patterns of the layers that each client has its own of
    frozen_layers: tuple[str, ...] = ()  # and of those that never change, beside a frozen backbone
    windows: bool = True  # a DICOM image with a window of its own is shown by that, not by `range`
    weights: str | None = None  # the SHA-256 of the pretrained file that the backbone began with
    tuned_blocks: int = 0  # if any, only this many of the backbone's last blocks are trained
    unit_length: bool = False  # features and embeddings are scaled to length 1
    target: str = "one"  # an image has "one" of the classes, or "several": any number of them
    unknown_below: float | None = None  # an image with no logit as high is of an unknown class
    enrolled: tuple[int, ...] = ()  # the last classes weren't trained: each one's number of images
    enrolled_scale: float = 0.0  # turns their cosines into logits
    identity_embedding: bool = False  # that layer is frozen, and passes the features through
    term_modules: bool = False  # in training, the network also holds the modules of its terms
    # The differential privacy of the run that made it, if that had any.
    epsilon: float | None = None
    delta: float | None = None
    unit: str | None = None

    @property
    def trained_classes(self) -> int:
        return len(self.classes) - len(self.enrolled)

    @property
    def built_in(self) -> bool:
        return self.backbone in ("cnn", "cnn_gn", "resnet18", "resnet18_gn", "scattering")

    @property
    def own_backbone(self) -> bool:
        return names_a_class(self.backbone)

    @property
    def solved_embedding(self) -> bool:
        """Whether the embedding layer was solved with the head, and so reads the read-out."""
        return self.readout in ("plain", "mirrored")

    @property
    def needs_seed(self) -> bool:
        """Whether a client may use random weights that the server doesn't send."""
        drawn = self.has_frozen_part and not self.weights
        unsent = drawn or self.local_layers or self.frozen_layers
        return bool(unsent or self.own_backbone or self.term_modules)

    @property
    def has_frozen_part(self) -> bool:
        """Whether all of the backbone is frozen, or all but its last blocks."""
        return self.frozen or self.tuned_blocks > 0

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ModelSpec":
        fixed: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }
        return cls(**fixed)


def names_a_class(backbone: str) -> bool:
    """Whether it is MODULE.CLASS, as the user's own is."""
    return "." in backbone and all(map(str.isidentifier, backbone.split(".")))
