"""A picture to uint8 pixels. Training and prediction both go through `decode`."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedquad_flwr.config.limits import MAX_CHANNELS
from fedquad_flwr.data.images.by_type import deep_values, read_by_type, shape_by_type
from fedquad_flwr.data.images.formats import DEEP_GREY, GREY, file_shape, is_lossy, read_file
from fedquad_flwr.data.images.pixel_range import Range, are_fractions, eight_bits, extent
from fedquad_flwr.data.images.samples import Samples, upright, with_alpha
from fedquad_flwr.data.readers.listing import Packed, Picture

# How an image was stored, which its pixels no longer show.
STORED = np.dtype(
    [
        ("area", np.int64),  # its pixels before resizing
        ("lossy", bool),
        ("deep", bool),  # not 8-bit; the next two fields are of deep images only
        ("extent", np.float64, 2),
        ("fractions", bool),
        ("ids", np.int64, 2),  # of any DICOM image: `Samples.patient_and_study`
    ]
)


def decode(
    picture: Picture, size: int, channels: int, pixel_range: Range | None = (), windows: bool = True
) -> np.ndarray:
    """The picture as a viewer shows it, stretched to (size, size, channels).

    `pixel_range` is a model's `spec.range`: the stored values that are black and white in an
    image that isn't 8-bit. If it is empty such an image is shown by its own values, and if it is
    None by its sample type, as format-1 models were trained. With `windows`, its `spec.windows`,
    a DICOM image that has a window of its own is shown by that instead.
    """
    return _decode(picture, size, channels, pixel_range, windows)[0]


def decode_all(
    pictures: Sequence[Picture], size: int, channels: int, pixel_range: Range | None, windows: bool
) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """A batch's pixels, how each was STORED, and by position what is wrong with unreadable ones."""
    pixels = np.zeros((len(pictures), size, size, channels), np.uint8)
    stored = np.zeros(len(pictures), STORED)
    faults = {}
    for i, picture in enumerate(pictures):
        try:
            pixels[i], stored[i] = _decode(picture, size, channels, pixel_range, windows)
        except Exception as error:  # the readers raise every kind on a damaged file
            faults[i] = _cause(error)
    return pixels, stored, faults


def largest_shape(pictures: Sequence[Picture], rules: int) -> tuple[int, int, int]:
    """From headers alone: the longest side, the most channels, and how many can't be read."""
    side = channels = 1
    unreadable = 0
    for picture in pictures:
        content = picture.content if isinstance(picture, Packed) else picture
        if isinstance(content, np.ndarray):
            height, width, depth = np.atleast_3d(content).shape
        else:
            try:
                height, width, depth = (shape_by_type if rules == 1 else file_shape)(content)
            except Exception:  # decoding will name it
                unreadable += 1
                continue
        side, channels = max(side, height, width), max(channels, depth)
    return side, channels, unreadable


def as_array(image: Image.Image) -> np.ndarray:
    """An opened image as a picture."""
    image = ImageOps.exif_transpose(image)
    if image.mode in DEEP_GREY:
        return deep_values(image)
    return np.asarray(_flattened(image, "L" if image.mode in GREY else "RGB"))


def _decode(
    picture: Picture, size: int, channels: int, pixel_range: Range | None, windows: bool
) -> tuple[np.ndarray, tuple]:
    content = picture.content if isinstance(picture, Packed) else picture
    if isinstance(content, np.ndarray):
        _check_array(content)
    found: Image.Image | np.ndarray | Samples
    if pixel_range is None:
        found = read_by_type(content, size)
    else:
        found = content if isinstance(content, np.ndarray) else read_file(content, size, windows)
    if isinstance(found, Image.Image):
        stored = (found.width * found.height, is_lossy(found), False, 0, False, 0)
        return _from_image(found, size, channels), stored
    if isinstance(found, np.ndarray):
        values = np.atleast_3d(found)
        found = (
            with_alpha(values) if values.shape[2] == 4 and channels in (1, 3) else Samples(values)
        )
    pixels, how = _from_samples(found, size, channels, pixel_range or ())
    return pixels, (*how, found.patient_and_study)


def _check_array(values: np.ndarray) -> None:
    if values.ndim not in (2, 3) or not values.size or values.shape[2:] > (MAX_CHANNELS,):
        raise ValueError(f"its shape is {values.shape}, not (height, width[, channels])")


def _from_samples(
    samples: Samples, size: int, channels: int, pixel_range: Range
) -> tuple[np.ndarray, tuple]:
    values, opacity, missing = samples.values, samples.opacity, samples.missing
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its values are {values.dtype}, not real numbers")
    area = values.shape[0] * values.shape[1]
    stored: tuple = (area, False, False, 0, False)
    if values.dtype == bool:
        values = values * np.uint8(255)
    elif values.dtype != np.uint8:
        visible = None if opacity is None else opacity > 0
        if missing is not None:
            known = np.count_nonzero(missing, 2) == 0
            visible = known if visible is None else visible & known
        found = extent(values, visible)
        stored = (area, False, True, found, are_fractions(values, found))
        values = eight_bits(values, found, pixel_range)
        if missing is not None:
            values[missing] = 0
    if samples.inverted:
        values = 255 - values
    if opacity is not None and values.shape[2] in (1, 3):
        layers = np.dstack([values, np.rint(255 * opacity).astype(np.uint8)])
        image = Image.fromarray(upright(layers, samples.orientation))
        return _from_image(image, size, channels), stored
    return _from_array(upright(values, samples.orientation), size, channels), stored


def _from_array(values: np.ndarray, size: int, channels: int) -> np.ndarray:
    depth = values.shape[2]
    if values.shape == (size, size, channels):
        return values
    if channels in (1, 3) and depth in (1, 3):
        return _from_image(
            Image.fromarray(values[..., 0] if depth == 1 else values), size, channels
        )
    if depth != channels:
        raise ValueError(f"its {depth} channels can't be turned into {channels}")
    return np.dstack([_from_array(values[..., i, None], size, 1) for i in range(depth)])


def _from_image(image: Image.Image, size: int, channels: int) -> np.ndarray:
    if channels not in (1, 3):
        raise ValueError(f"it gives 1 or 3 channels, not {channels}")
    image = _flattened(image, "L" if channels == 1 else "RGB")
    if image.size != (size, size):
        image = image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=4)
    return np.asarray(image).reshape(size, size, channels)


def _flattened(image: Image.Image, mode: str) -> Image.Image:
    """With white behind what is transparent."""
    if through := {"LAB": "RGB", "La": "LA"}.get(image.mode):  # all that Pillow turns these into
        image = image.convert(through)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "damaged, or not a PNG, JPEG, TIFF, BMP, GIF, WebP, AVIF, PNM, JPEG 2000 or DICOM"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
