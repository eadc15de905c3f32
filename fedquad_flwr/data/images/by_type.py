"""How format-1 runs and models read images: Pillow alone, and scaled by the sample type."""

import numpy as np
from PIL import Image

from fedquad_flwr.data.images.formats import DEEP_GREY, FORMATS, GREY, loaded, opened


def read_by_type(content: str | bytes | np.ndarray, size: int) -> Image.Image | np.ndarray:
    """With 8 bits a sample."""
    if isinstance(content, np.ndarray):
        return _eight_bits(content)
    with opened(content) as file:
        image: Image.Image = Image.open(file, formats=FORMATS)
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise ValueError("it has several pages, and 3-D volumes are not supported")
        image = loaded(image, size)
    return Image.fromarray(_eight_bits(deep_values(image))) if image.mode in DEEP_GREY else image


def shape_by_type(content: str | bytes) -> tuple[int, ...]:
    with opened(content) as file:
        image = Image.open(file, formats=FORMATS)
        return image.height, image.width, 1 if image.mode in GREY else 3


def deep_values(image: Image.Image) -> np.ndarray:
    """Pillow widens some 16-bit formats, and this undoes it."""
    values = np.asarray(image)
    narrow = image.mode == "I" and values.min() >= 0 and values.max() < 2**16
    return values.astype(np.uint16) if narrow else values


def _eight_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    kind = values.dtype.kind
    white = 1 if kind in "bf" else 65535 if kind == "u" and values.itemsize == 2 else 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its {values.dtype} values run from {values.min():g} to {values.max():g}, outside"
            f" 0 to {white}: scale them, and save them as uint8"
        )
    return np.rint(values.astype(np.float32) * np.float32(255 / white)).astype(np.uint8)
