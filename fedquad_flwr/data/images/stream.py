"""Pictures to batches of pixels, decoded ahead of their use."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fedquad_flwr.config.limits import MIN_SIZE
from fedquad_flwr.data.decode import decode_all, largest_shape
from fedquad_flwr.data.images.parallel import parallel_map
from fedquad_flwr.data.images.pixel_range import Range
from fedquad_flwr.data.readers.listing import Listing, Packed, Picture
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically

log = logging.getLogger(__name__)

AUTOMATIC_SIZE = 64  # the most that data.size=null picks
BATCH_IMAGES = 128
BATCH_BYTES = 2**23
LOG_SECONDS = 5
MOST_NAMED = 10  # unreadable images, in an error
MOST_UNREADABLE = 1000  # so many mean a wrong folder or format, and reading on is a waste


class DecodedBatch(NamedTuple):
    rows: np.ndarray  # positions among the pictures given
    names: list[str]
    pixels: np.ndarray
    stored: np.ndarray  # of `decode.STORED`


class Unreadable(FedQuadError):
    """One line about the images that can't be read."""

    faults: list[tuple[str, str]]  # each one's name and cause

    def listed_in(self, path: Path) -> FedQuadError:
        """If the line can't name them all, write them to a file, and point to that."""
        if len(self.faults) <= MOST_NAMED:
            return self
        write_atomically(path, "".join(f"{name!r}: {cause}\n" for name, cause in self.faults))
        return FedQuadError(f"{self}, listed in {path}")


def decoded(
    pictures: Iterable[Picture],
    size: int,
    channels: int,
    pixel_range: Range | None = (),
    give_up: bool = False,
    windows: bool = True,
) -> Iterator[DecodedBatch]:
    """Yield the pictures that can be read, then raise one error that names those that can't.

    Reading stops early if the first MOST_UNREADABLE all fail, or with `give_up` once so many have.
    """
    count = max(1, min(BATCH_IMAGES, BATCH_BYTES // (size * size * channels)))
    work = partial(
        decode_all, size=size, channels=channels, pixel_range=pixel_range, windows=windows
    )
    start, unreadable = 0, []
    for batch, (pixels, stored, faults) in parallel_map(work, _batched(pictures, count)):
        names = [_name(picture, start + i) for i, picture in enumerate(batch)]
        unreadable += [(names[i], cause) for i, cause in faults.items()]
        if good := [i for i in range(len(batch)) if i not in faults]:
            kept = pixels[good] if faults else pixels
            yield DecodedBatch(start + np.array(good), [names[i] for i in good], kept, stored[good])
        start += len(batch)
        if len(unreadable) >= MOST_UNREADABLE and (give_up or len(unreadable) == start):
            raise _unreadable(unreadable, f"the first {start:,}")
    if unreadable:
        raise _unreadable(unreadable, f"{start:,}")


def choose_shape(
    listing: Listing, size: int | None, channels: int | None, rules: int
) -> tuple[int, int]:
    """Fill in what is None. Each is a maximum over the images, and so also over sites."""
    side, depth, unreadable = MIN_SIZE, 1, 0
    if size is None or channels is None:
        batches = _batched(listing.samples or listing.pictures(), BATCH_IMAGES)
        for _, found in parallel_map(partial(largest_shape, rules=rules), batches):
            side, depth = max(side, found[0]), max(depth, found[1])
            unreadable += found[2]
            settled = (size or side >= AUTOMATIC_SIZE) and (channels or depth >= 3)
            if settled or unreadable >= MOST_UNREADABLE:
                break
    return size or min(side, AUTOMATIC_SIZE), channels or depth


def with_progress(
    batches: Iterable[DecodedBatch], total: int | None, doing: str
) -> Iterator[DecodedBatch]:
    """A bar in a terminal, and elsewhere a line in the log now and then."""
    terminal = sys.stderr.isatty()
    start = shown = time.monotonic()
    with tqdm(total=total, desc=doing, unit=" images", delay=1, disable=not terminal) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch.rows))
            if not terminal and (now := time.monotonic()) > shown + LOG_SECONDS:
                shown, done = now, int(batch.rows[-1]) + 1
                log.info(tqdm.format_meter(done, total, now - start, 0, doing, unit=" images"))


def _unreadable(faults: list[tuple[str, str]], among: str) -> Unreadable:
    named = faults if len(faults) <= MOST_NAMED else faults[:3]
    parts = [f"{name!r} ({' '.join(cause.split())})" for name, cause in named]
    rest = f" and {len(faults) - len(named):,} more" if named is not faults else ""
    error = Unreadable(f"{len(faults):,} of {among} images can't be read: {', '.join(parts)}{rest}")
    error.faults = faults
    return error


def _batched(pictures: Iterable[Picture], count: int) -> Iterator[list[Picture]]:
    remaining = iter(pictures)
    while batch := list(islice(remaining, count)):
        yield batch


def _name(picture: Picture, row: int) -> str:
    if isinstance(picture, Packed):
        return picture.name
    return picture if isinstance(picture, str) else f"image {row}"
