"""A 2-D DICOM image, by pydicom.

Its header names a patient, and pydicom quotes values when it complains. So pydicom is silenced,
and no error here says more than what kind of fault a file has.
"""

import hashlib
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from pydicom import Dataset, dcmread, pixels, uid

from fedquad_flwr.config.limits import MAX_PIXELS
from fedquad_flwr.data.images import dicom_jpeg
from fedquad_flwr.data.images.samples import Samples

warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")
logging.getLogger("pydicom").propagate = False
dicom_jpeg.register()

GREY = ("MONOCHROME1", "MONOCHROME2")
PLAIN_SYNTAXES = {  # by whether they are implicit, and little-endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
ROWS_AT_ONCE = 32
NO_IMAGE = "it is a DICOM file without an image, such as a report or a plan: move it away"


class _Refused(ValueError):
    """In our own words."""


def read_dicom(file: IO[bytes], windows: bool) -> Samples:
    """With `windows`, a grey image that has its own window or VOI LUT is shown by that, in 8 bits.

    Any other grey image keeps its values, in the modality's units such as Hounsfield's.
    """
    with _quietly("its DICOM header is damaged"):
        header = _header(file, stop_before_pixels=False)
        if not any(f"{kind}PixelData" in header for kind in ("", "Float", "DoubleFloat")):
            raise _Refused(NO_IMAGE)
        patient = _digest(header.get("PatientID") or header.get("PatientName"))
        ids = patient, _digest(header.get("StudyInstanceUID"))
    with _quietly("its DICOM pixels are cut short, damaged, or compressed in an unknown way"):
        stored = pixels.pixel_array(header)  # which turns YBR into RGB
    with _quietly("its DICOM rescale, window or palette is damaged"):
        if header.PhotometricInterpretation in GREY:
            return _grey(stored, header, windows)._replace(patient_and_study=ids)
        return Samples(_colour(stored, header), patient_and_study=ids)


def dicom_shape(file: IO[bytes]) -> tuple[int, int, int]:
    with _quietly("its DICOM header is damaged"):
        header = _header(file, stop_before_pixels=True)
        return header.Rows, header.Columns, 1 if header.PhotometricInterpretation in GREY else 3


@contextmanager
def _quietly(fault: str) -> Iterator[None]:
    try:
        yield
    except _Refused:
        raise
    except Exception:
        raise ValueError(fault) from None


def _header(file: IO[bytes], stop_before_pixels: bool) -> Dataset:
    header = dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    if "Rows" not in header:
        raise _Refused(NO_IMAGE)
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise _Refused("it has several frames, and 3-D volumes and videos are not supported")
    if header.Rows * header.Columns > MAX_PIXELS:
        raise _Refused(f"it has more pixels than the limit of {MAX_PIXELS:,}")
    if not header.file_meta.get("TransferSyntaxUID"):  # an old file, without the usual start
        header.file_meta.TransferSyntaxUID = PLAIN_SYNTAXES[header.original_encoding]  # type: ignore[index]
    # An "enhanced" file keeps its rescale and its window further down.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in header.get(groups) or ():
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for settings in group.get(name) or ():
                    header.update(settings)
    return header


def _grey(stored: np.ndarray, header: Dataset, windows: bool) -> Samples:
    inverse = header.get("PresentationLUTShape") == "INVERSE"  # MONOCHROME1 may say it again
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or inverse
    rescale = header.get("RescaleSlope"), header.get("RescaleIntercept")
    if None in rescale or rescale == (1, 0):  # so that 8 bits stay 8 bits
        header.pop("RescaleSlope", None)
    if windows and (header.get("VOILUTSequence") or _has_window(header)):
        return Samples(_by_level(_windowed, stored, header)[..., None], inverted=inverted)
    values = stored > 0 if header.BitsAllocated == 1 else _by_level(_rescaled, stored, header)
    padding = None if inverted else header.get("PixelPaddingValue")  # as around a CT's circle
    missing = None if padding is None else (stored == padding)[..., None]
    return Samples(values[..., None], inverted=inverted, missing=missing)


def _has_window(header: Dataset) -> bool:
    """Some devices write an empty window, or one that is too narrow to be valid."""
    if header.get("WindowCenter") is None or not header.get("WindowWidth"):
        return False
    width = np.ravel(header.WindowWidth)[0]
    return width >= 1 or (width > 0 and header.get("VOILUTFunction", "LINEAR") != "LINEAR")


def _by_level(
    function: Callable[[np.ndarray, Dataset], np.ndarray], stored: np.ndarray, header: Dataset
) -> np.ndarray:
    """`function` of each pixel. With 16 bits or fewer, it is worked out once for each level."""
    if stored.itemsize > 2:
        return function(stored, header)
    levels = np.arange(int(stored.min()), int(stored.max()) + 1)
    if (values := function(levels, header)) is levels:
        return stored
    table = np.zeros(2**16, values.dtype)
    table[levels] = values  # negative levels count from the end
    found = np.empty(stored.shape, values.dtype)
    for row in range(0, len(stored), ROWS_AT_ONCE):  # `take` makes a 64-bit copy of its indices
        rows = slice(row, row + ROWS_AT_ONCE)
        found[rows] = table.take(stored[rows].astype(np.uint16))
    return found


def _rescaled(stored: np.ndarray, header: Dataset) -> np.ndarray:
    """In 16 bits where that loses nothing, as with Hounsfield units."""
    values = pixels.apply_modality_lut(stored, header)
    if values is stored or stored.dtype.kind == "f":
        return values
    small = values.clip(-(2**15), 2**15 - 1).astype(np.int16)
    return small if (small == values).all() else values


def _windowed(stored: np.ndarray, header: Dataset) -> np.ndarray:
    """By the first of its VOI LUTs, or else the first of its windows."""
    values = pixels.apply_modality_lut(stored, header)
    if header.get("VOILUTSequence"):
        black, white = 0, 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1
        shown = pixels.apply_voi(np.rint(values).astype(np.int64), header)
    else:
        header.setdefault("BitsStored", 16)  # floating-point pixels have neither
        header.setdefault("PixelRepresentation", 0)
        black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
        shown = pixels.apply_windowing(values, header)
    return _eight_bits(shown, black, white)


def _colour(stored: np.ndarray, header: Dataset) -> np.ndarray:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, header)[..., :3]
        return _eight_bits(colours, 0, 2 ** header.RedPaletteColorLookupTableDescriptor[2] - 1)
    return stored if header.BitsStored == 8 else _eight_bits(stored, 0, 2**header.BitsStored - 1)


def _eight_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values - float(black)) * (255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _digest(value: object) -> int:
    """A number that tells one patient or study from another, or 0 for none. It is never stored."""
    text = str(value or "").strip().encode(errors="replace")
    return int.from_bytes(hashlib.sha256(text).digest()[:7]) if text else 0
