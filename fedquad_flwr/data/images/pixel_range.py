"""Which stored values are black and white, in deep images: those that aren't 8-bit.

An image's extent is its darkest and brightest value. A site's range covers its images' extents,
and a run's range covers its sites' ranges. This needs NumPy alone.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fedquad_flwr.config.limits import HUGE
from fedquad_flwr.config.schema import RANGE

Range = tuple[float, ...]  # (black, white), or empty if every image that was measured is 8-bit
Extent = tuple[float, float]  # NaN for an image without a value

USUAL_WHITES = (1, 255, 65535)
# What sensors and GIS programs write where they have no measurement.
NO_DATA = (-(2**31), -99999, -32768, -32767, -9999, -999, 9999, 32767, 65535, 2**31 - 1, 2**32 - 1)
MEASURED_PIXELS = 2**16  # of one image
WIDE = 64  # on a range that reaches this far, an image of fractions would be black


def check_range(values: Sequence[float]) -> None:
    """Refuse all but an empty range and two finite numbers in order."""
    if len(values):
        RANGE.check("data.range", values)


def extent(values: np.ndarray, visible: np.ndarray | None = None) -> Extent:
    """Of an image of (height, width, channels), without hot pixels and no-data values."""
    step = math.ceil(math.sqrt(values[..., 0].size / MEASURED_PIXELS))
    some = values[::step, ::step]
    some = (some if visible is None else some[visible[::step, ::step]]).astype(np.float64).ravel()
    some = some[np.abs(some) < HUGE]
    few = max(len(some) // 200, min(4, len(some) // 32))
    return _without_outliers(some, some, few, 1) if len(some) else (math.nan, math.nan)


def are_fractions(values: np.ndarray, found: Extent) -> bool:
    """Whether an image holds shares of white, from 0 to 1, as resampling leaves them."""
    return values.dtype.kind == "f" and _about_unit(*found) and found not in ((0, 0), (1, 1))


def own_range(extents: np.ndarray, fractions: np.ndarray) -> Range:
    """A site's range, from a row for each deep image: its extent, and if it holds fractions."""
    if (np.abs(extents[~fractions]) >= WIDE).any():  # then fractions keep their own scale
        extents = extents[~fractions]
    lows, highs = extents[~np.isnan(extents[:, 0])].T
    if not len(lows):
        return ()
    few = max(len(lows) // 50, int(len(lows) >= 8))
    return _covering(*_without_outliers(lows, highs, few, 8))


def agreed_range(ranges: Iterable[Sequence[float]]) -> Range:
    """The run's range, from each site's own. Their order doesn't matter."""
    given = [each for each in ranges if len(each)]
    if not given:
        return ()
    if any(map(_is_wide, given)):
        given = [each for each in given if not _about_unit(*each)]
    return float(min(each[0] for each in given)), float(max(each[1] for each in given))


def eight_bits(values: np.ndarray, found: Extent, pixel_range: Range) -> np.ndarray:
    """A deep image whose extent is `found`, scaled by the run's range. NaN becomes black."""
    black, white = _range_for(values, found, pixel_range)
    scaled: np.ndarray = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
    np.fmin(np.fmax(scaled, black, out=scaled), white, out=scaled)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.rint(scaled, out=scaled).clip(0, 255).astype(np.uint8)


def _range_for(values: np.ndarray, found: Extent, pixel_range: Range) -> Range:
    """The run's, unless it has none or this image is plainly on another scale."""
    (low, high), whole = np.nan_to_num(found), values.dtype.kind != "f"
    if are_fractions(values, found) and (_is_wide(pixel_range) if pixel_range else high > 1 / 256):
        return 0, 1
    if pixel_range and not (whole and high > 1 and _about_unit(*pixel_range)):
        return pixel_range
    if low >= 0 and high <= 255 and (whole or not _about_unit(low, high)):
        return 0, 255  # an 8-bit image in a wider type
    return _covering(low, high)


def _about_unit(low: float, high: float) -> bool:
    return low >= -0.25 and high <= 1.25


def _is_wide(pixel_range: Sequence[float]) -> bool:
    return max(map(abs, pixel_range)) >= WIDE


def _covering(low: float, high: float) -> Range:
    """A usual range if the values fill much of one, and otherwise just what they span."""
    for white in USUAL_WHITES:
        filled = high > white / 2 and high - low > white / 4
        if low >= 0 and high <= white and (filled or low == high):
            return 0.0, float(white)
    margin = abs(low) if low == high else 0  # one flat value is shown as grey
    return float(low - margin), float(high + margin)


def _without_outliers(lows: np.ndarray, highs: np.ndarray, few: int, reach: int) -> Extent:
    """The extent of pixels or of images, each of which runs from `lows` to `highs`.

    The `few` at either end are left out if they lie over `reach` times the others' span away.
    No-data values are left out however many they are, unless they are near the others.
    """
    for end in (lows.min(), highs.max()):  # a no-data value that its maker chose
        others = (lows != end) | (highs != end)
        if (
            abs(end) > 65535
            and 0 < np.abs([lows, highs])[:, others].max(initial=0) < abs(end) / 100
        ):
            lows, highs = lows[others], highs[others]
    marked = np.isin(lows, (0, *NO_DATA)) & np.isin(highs, (0, *NO_DATA))
    if marked.all():
        low, high = lows.min(), highs.max()
        return (0.0 if low < 0 <= high else float(low)), float(high)
    rising, falling = np.sort(lows[~marked]), np.sort(highs[~marked])[::-1]
    few = min(few, len(rising) // 4)
    margin = reach * (falling[few] - rising[few]) or np.inf
    low = rising[rising >= rising[few] - margin][0]
    high = falling[falling <= falling[few] + margin][0]

    # Zero is more often a true black: it counts unless it is rare, and would cost most levels.
    zeros = np.mean(marked & (lows == 0))
    if zeros and (zeros > 1 / 4 or low == high or max(low, -high) <= max(8 * (high - low), 255)):
        low, high = min(low, 0), max(high, 0)
    rest, span = np.concatenate([lows[marked], highs[marked]]), high - low
    near = rest[(rest != 0) & (rest >= low - span) & (rest <= high + 3 * span)]
    return float(near.min(initial=low)), float(near.max(initial=high))
