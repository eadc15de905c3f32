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
    readout: str = "none"  # else the embedding layer reads `Network.read_out`
    range: tuple[float, ...] | None = None  # the stored values that are black and white
    temperature: float | None = None  # divides the logits; None: not calibrated
    backbone_size: int | None = None  # images are enlarged to this, which the backbone takes whole
    power: float = 1.0  # each logit's distance from the largest is raised to it, to calibrate

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ModelSpec":
        fixed: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }
        return cls(**fixed)
