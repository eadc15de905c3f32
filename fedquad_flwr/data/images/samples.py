"""An image's stored numbers, with what it takes to show them."""

from typing import NamedTuple

import numpy as np

from fedquad_flwr.data.images.pixel_range import USUAL_WHITES


class Samples(NamedTuple):
    values: np.ndarray  # (height, width, channels) of any real type, without alpha
    opacity: np.ndarray | None = None  # (height, width), from 0 to 1
    inverted: bool = False  # the lowest value is white
    orientation: int = 1  # as EXIF numbers them
    missing: np.ndarray | None = None  # like `values`: where the file says that it has no data
    patient_and_study: tuple[int, int] = (0, 0)  # digests of a DICOM's ids; 0 if it has none


def with_alpha(values: np.ndarray) -> Samples:
    """From grey or colour, and then an alpha channel."""
    alpha = np.nan_to_num(values[..., -1])
    # Alpha is on a scale of its own: the least usual one that holds it, or else its type's.
    opaque = next((white for white in USUAL_WHITES if alpha.max() <= white), np.inf)
    if alpha.dtype.kind in "iu":
        most = np.iinfo(alpha.dtype).max
        opaque = most if alpha.itemsize == 1 else min(opaque, most)
    return Samples(values[..., :-1], (alpha / opaque).clip(0, 1))


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return values[:: -1 if down else 1, :: -1 if across else 1]
