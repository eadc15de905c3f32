"""The picture in a TIFF file, through tifffile."""

import logging
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from fedquad_flwr.config.limits import MAX_CHANNELS, MAX_PIXELS
from fedquad_flwr.data.images.samples import Samples, with_alpha

# It logs each quirk of each file. One that matters raises, and is named with the others.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
COLOURS = {**dict.fromkeys(GREY, 1), PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.RGB: 3}  # samples of each
FAX_AND_JPEG = [COMPRESSION[each] for each in ("CCITTRLE", "CCITT_T4", "CCITT_T6", "OJPEG", "JPEG")]
MOST_PAGES = 100  # more than any pyramid has


def tiff_shape(file: IO[bytes]) -> tuple[int, int, int]:
    """Height, width and channels, from the header."""
    with _open(file) as tiff:
        page, picture = _main_picture(tiff)
        channels = 3
        if page.photometric in GREY:
            channels = 1 if _has_alpha(page) else picture.size // _area(page)
        return page.imagelength, page.imagewidth, channels


def read_tiff(file: IO[bytes]) -> Samples | Image.Image:
    with _open(file) as tiff:
        page, picture = _main_picture(tiff)
        fax_or_jpeg = page.compression in FAX_AND_JPEG and page.dtype.itemsize == 1
        if page.photometric not in COLOURS or fax_or_jpeg:
            # tifffile leaves CMYK, Lab and YCbCr as they are stored, and Pillow converts them.
            image = Image.open(file, formats=["TIFF"])
            image.seek(page.index)
            return image
        values = picture.asarray(maxworkers=1)
        values = np.atleast_3d(np.moveaxis(values, 0, -1) if picture.axes[0] != "Y" else values)
        samples = _as_tagged(values, page)
        for mask in islice(tiff.pages, page.index + 1, page.index + 2):
            if mask.is_mask and mask.shape == values.shape[:2]:  # type: ignore[union-attr]
                samples = samples._replace(opacity=(mask.asarray() != 0).astype(np.float32))
        return samples._replace(
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            orientation=page.tags.valueof("Orientation", 1),
        )


def _open(file: IO[bytes]) -> TiffFile:
    return TiffFile(file, name="image", _multifile=False)  # never follow it to other files


def _main_picture(tiff: TiffFile) -> tuple[Any, Any]:
    """The largest page, and what to read: that page, or all that are channels of one picture."""
    pages: list[Any] = [*islice(tiff.pages, MOST_PAGES)]
    if not pages:
        raise ValueError("damaged: it has no pages")
    pages += islice(pages[0].pages or (), MOST_PAGES)
    pages = [each for each in pages if not (each.is_reduced or each.is_mask)] or pages
    page = picture = max(pages, key=_area)
    # Not every program flags its previews, but they are much smaller than the picture.
    several = sum(2 * _area(each) > _area(page) for each in pages) > 1
    if several or (page.is_imagej and (tiff.imagej_metadata or {}).get("images", 1) > 1):
        picture = tiff.series[0]
    if picture.axes not in (("YX", "YXS", "SYX") if picture is page else ("CYX",)):
        raise ValueError("it has several pages, and 3-D volumes are not supported")
    if _area(page) > MAX_PIXELS:
        raise ValueError(f"its {_area(page)} pixels exceed the limit of {MAX_PIXELS}")
    if picture.size > MAX_CHANNELS * _area(page):
        raise ValueError(f"it has more than {MAX_CHANNELS} channels")
    return page, picture


def _area(page: Any) -> int:
    return page.imagelength * page.imagewidth


def _has_alpha(page: Any) -> bool:
    extra = page.samplesperpixel - COLOURS[page.photometric]
    return extra > 0 and (page.extrasamples[0] != 0 if page.extrasamples else extra == 1)


def _as_tagged(values: np.ndarray, page: Any) -> Samples:
    """Apply the tags for depth, alpha, palette and no-data."""
    colours, bits = COLOURS[page.photometric], page.bitspersample
    if page.photometric != PHOTOMETRIC.PALETTE and bits in range(2, 8):
        values = np.rint(values * (255 / (2**bits - 1))).astype(np.uint8)
    opacity = None
    if _has_alpha(page):
        values, opacity = with_alpha(values[..., : colours + 1])[:2]
        if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):  # the colours are premultiplied
            plain = values / np.where(opacity, opacity, 1)[..., None]  # type: ignore[arg-type]
            if values.dtype.kind in "iu":
                plain = np.rint(plain).clip(None, np.iinfo(values.dtype).max)
            values = plain.astype(values.dtype)
    if page.photometric == PHOTOMETRIC.PALETTE:
        table = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # as libtiff reads it
        return Samples(table.astype(np.uint8)[values[..., 0].astype(np.intp)], opacity)
    if page.photometric == PHOTOMETRIC.RGB:
        values = values[..., :3]
    missing = None
    # Not `page.nodata`, which is 0 where tifffile doubts the type, as for 1700 in int16.
    if values.itemsize > 1 and (text := page.tags.valueof("GDAL_NODATA")):
        with np.errstate(over="ignore"):
            missing = values == float(text.replace(",", "."))
    return Samples(values, opacity, missing=missing)
