"""Opening an image file: as an 8-bit Pillow image, or as the samples that Pillow would cut."""

import io
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedquad_flwr.data.images.dicom_start import is_dicom
from fedquad_flwr.data.images.samples import Samples, with_alpha

# Named, because Pillow would hand some other formats (EPS) to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
DEEP_GREY = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")
GREY = ("1", "L", "LA", "La", *DEEP_GREY)
TIFF_STARTS, JPEG_START = (b"II", b"MM"), b"\xff\xd8"
JPEG2000_SIZE = b"\xff\x4f\xff\x51"  # after these markers, byte 38 is the depth less one


def read_file(content: str | bytes, size: int, windows: bool = True) -> Image.Image | Samples:
    """`content` is a path or a file's bytes, and `size` the side that it will be resized to.

    `windows` says whether a DICOM is shown by its own window.
    """
    with opened(content) as file:
        if is_dicom(file):
            from fedquad_flwr.data.images.dicom import read_dicom

            return read_dicom(file, windows)
        if _start(file) in TIFF_STARTS:
            from fedquad_flwr.data.images.tiff import read_tiff

            found = read_tiff(file)
            return found if isinstance(found, Samples) else loaded(found, size)
        try:
            image = Image.open(file, formats=FORMATS)
        except UnidentifiedImageError:
            if _start(file) != JPEG_START:
                raise
            return _decoded(file, "jpeg")  # Pillow opens only those of 8 bits
        if (samples := _beyond_pillow(image, file)) is not None:
            return samples._replace(orientation=image.getexif().get(ExifTags.Base.Orientation, 1))
        loaded(image, size)
    if image.mode not in DEEP_GREY:
        return image
    values, clear = np.asarray(image), image.info.get("transparency")
    return Samples(values[..., None], None if clear is None else np.float32(1) * (values != clear))


def file_shape(content: str | bytes) -> tuple[int, ...]:
    """Height, width and channels, from the header."""
    with opened(content) as file:
        if is_dicom(file):
            from fedquad_flwr.data.images.dicom import dicom_shape

            return dicom_shape(file)
        if _start(file) in TIFF_STARTS:
            from fedquad_flwr.data.images.tiff import tiff_shape

            return tiff_shape(file)
        try:
            image = Image.open(file, formats=FORMATS)
        except UnidentifiedImageError:
            return read_file(content, 0).values.shape  # type: ignore[union-attr]
        grey = image.mode in GREY or _png_mode(image) == "LA;16B"
        return image.height, image.width, 1 if grey else 3


def opened(content: str | bytes) -> IO[bytes]:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    return open(content, "rb")  # noqa: PTH123 (pathlib takes several times as long)


def loaded(image: Image.Image, size: int) -> Image.Image:
    """Upright, and no longer in need of its file."""
    image.draft(None, (4 * size, 4 * size))  # a large JPEG skips detail that would be lost
    ImageOps.exif_transpose(image, in_place=True)
    return image


def is_lossy(image: Image.Image) -> bool:
    """Whether saving may have changed its pixels."""
    coded = image.format in ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000")
    return coded or image.mode == "P" or image.info.get("compression") in ("jpeg", "tiff_jpeg")


def _beyond_pillow(image: Image.Image, file: IO[bytes]) -> Samples | None:
    """Pillow keeps only the top 8 bits of colour, which are all 0 in a dim picture."""
    if _png_mode(image) in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return _decoded(file, "png")
    if image.format == "JPEG2000":
        file.seek(0)
        if (header := file.read().partition(JPEG2000_SIZE)[2]) and header[38] > 7:
            return _decoded(file, "jpeg2k")
    if image.format == "PPM" and image.mode == "RGB":
        codec, _, offset, settings = image.tile[0]  # type: ignore[attr-defined]
        if codec != "raw" and settings[-1] > 255:
            file.seek(offset)
            rest, shape = file.read(), (image.height, image.width, 3)
            values = np.frombuffer(rest, ">u2") if codec == "ppm" else np.array(rest.split(), int)
            return Samples(values[: np.prod(shape)].reshape(shape))
    return None


def _decoded(file: IO[bytes], codec: str) -> Samples:
    import imagecodecs

    file.seek(0)
    values = np.atleast_3d(getattr(imagecodecs, f"{codec}_decode")(file.read()))
    return with_alpha(values) if values.shape[2] in (2, 4) else Samples(values)


def _png_mode(image: Image.Image) -> str | None:
    return image.tile[0][3] if image.format == "PNG" else None  # type: ignore[attr-defined]


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(2)
    file.seek(0)
    return start
