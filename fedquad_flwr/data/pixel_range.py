"""Which stored values are black and white, in images that aren't 8-bit. This needs NumPy alone."""

from collections.abc import Iterable, Sequence

from fedquad_flwr.errors import FedQuadError

# (black, white), or empty if every image that was measured is 8-bit.
Range = tuple[float, ...]

WIDE = 64  # on a range this wide, an image of fractions from 0 to 1 would be black


def check_range(values: Sequence[float]) -> None:
    """Refuse all but an empty range and two finite numbers in order."""
    numbers = all(isinstance(each, int | float) and abs(each) < 1e300 for each in values)
    if len(values) and not (numbers and len(values) == 2 and values[0] < values[1]):
        raise FedQuadError(f"data.range must be [black,white] with black lower, not {values}")


def agreed_range(ranges: Iterable[Sequence[float]]) -> Range:
    """The run's range, from each site's own. Their order doesn't matter."""
    given = [each for each in ranges if len(each)]
    if not given:
        return ()
    if any(white - black >= WIDE for black, white in given):  # fractions keep their own scale
        given = [(black, white) for black, white in given if black < 0 or white > 1]
    return float(min(each[0] for each in given)), float(max(each[1] for each in given))
