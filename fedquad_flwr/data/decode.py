"""A picture to uint8 pixels. Training and prediction both go through `decode`."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedquad_flwr.data.limits import MAX_CHANNELS
from fedquad_flwr.data.listing import Packed, Picture

# Named, because Pillow would hand some other formats (EPS) to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
DEEP_GREY = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")
GREY = ("1", "L", "LA", *DEEP_GREY)


def decode(picture: Picture, size: int, channels: int) -> np.ndarray:
    """The picture as a viewer shows it, stretched to (size, size, channels)."""
    content = picture.content if isinstance(picture, Packed) else picture
    if isinstance(content, np.ndarray):
        return _from_array(content, size, channels)
    with _open(content) as image:
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise ValueError("it has several pages, and 3-D volumes are not supported")
        image.draft(None, (4 * size, 4 * size))  # a large JPEG skips detail that would be lost
        ImageOps.exif_transpose(image, in_place=True)
        return _from_image(image, size, channels)


def decode_all(
    pictures: Sequence[Picture], size: int, channels: int
) -> tuple[np.ndarray, dict[int, str]]:
    """The pixels of a batch, and by position what is wrong with those that stay black."""
    pixels = np.zeros((len(pictures), size, size, channels), np.uint8)
    faults = {}
    for i, picture in enumerate(pictures):
        try:
            pixels[i] = decode(picture, size, channels)
        except Exception as error:  # Pillow's readers raise every kind on a damaged file
            faults[i] = _cause(error)
    return pixels, faults


def largest_shape(pictures: Sequence[Picture]) -> tuple[int, int]:
    """The longest side and the most channels among pictures, from their headers alone."""
    side = channels = 1
    for picture in pictures:
        content = picture.content if isinstance(picture, Packed) else picture
        if isinstance(content, np.ndarray):
            height, width, depth = np.atleast_3d(content).shape
        else:
            try:
                with _open(content) as image:
                    (width, height), depth = image.size, 1 if image.mode in GREY else 3
            except Exception:  # decoding will name it
                continue
        side, channels = max(side, height, width), max(channels, depth)
    return side, channels


def as_array(image: Image.Image) -> np.ndarray:
    """An opened image as a picture."""
    image = ImageOps.exif_transpose(image)
    return np.asarray(_flattened(image, "L" if image.mode in GREY else "RGB"))


def _open(file: str | bytes) -> Image.Image:
    return Image.open(file if isinstance(file, str) else io.BytesIO(file), formats=FORMATS)


def _from_image(image: Image.Image, size: int, channels: int) -> np.ndarray:
    if channels not in (1, 3):
        raise ValueError(f"an image file gives 1 or 3 channels, not {channels}")
    image = _flattened(image, "L" if channels == 1 else "RGB")
    if image.size != (size, size):
        image = image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=4)
    return np.asarray(image).reshape(size, size, channels)


def _flattened(image: Image.Image, mode: str) -> Image.Image:
    """With 8 bits a channel, and white behind what is transparent."""
    if image.mode in DEEP_GREY:
        values = np.asarray(image)
        if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
            values = values.astype(np.uint16)  # Pillow widens some 16-bit formats
        image = Image.fromarray(_eight_bits(values))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _from_array(values: np.ndarray, size: int, channels: int) -> np.ndarray:
    if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] > MAX_CHANNELS:
        raise ValueError(f"its shape is {values.shape}, not (height, width[, channels])")
    values = np.atleast_3d(_eight_bits(values))
    depth = values.shape[2]
    if values.shape == (size, size, channels):
        return values
    if channels in (1, 3) and depth in (1, 3, 4):
        image = Image.fromarray(values[..., 0] if depth == 1 else values)
        return _from_image(image, size, channels)
    if depth != channels:
        raise ValueError(f"its {depth} channels can't be turned into {channels}")
    return np.dstack([_from_array(values[..., i], size, 1) for i in range(depth)])


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale by the type's range, not the image's own, so that brightness stays comparable."""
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


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "damaged, or not a PNG, JPEG, TIFF, BMP, GIF, WebP, AVIF, PNM or JPEG 2000 image"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
