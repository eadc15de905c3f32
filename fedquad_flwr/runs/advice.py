"""A better method for the user's images, where there clearly is one."""

from fedquad_flwr.config.schema import Config
from fedquad_flwr.models.spec import ModelSpec

FEW_IMAGES = 20_000  # beyond this, features take long on a CPU, and training has more to go on
SMALLEST_PHOTO = 32  # pixels


def pretrained_advice(cfg: Config, spec: ModelSpec, images: int, simulated: bool) -> str | None:
    """One line for the log, unless the user has chosen a network or a model to start from."""
    photos = spec.size >= SMALLEST_PHOTO and spec.channels in (1, 3)
    chosen = cfg.model.init or spec.own_backbone or spec.unit_length
    published = simulated and cfg.data.name != "custom"
    if published or chosen or not photos or images > FEW_IMAGES:
        return None
    return f"On {images:,} images, method=fedquad_pretrained is usually more accurate, and faster"
