"""Pictures to batches of pixels, decoded ahead of their use."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fedquad_flwr.data.decode import decode_all, largest_shape
from fedquad_flwr.data.limits import MIN_SIZE
from fedquad_flwr.data.listing import Listing, Packed, Picture
from fedquad_flwr.data.parallel import parallel_map
from fedquad_flwr.errors import FedQuadError

log = logging.getLogger(__name__)

AUTOMATIC_SIZE = 64  # the most that data.size=null picks
BATCH_IMAGES = 128
BATCH_BYTES = 2**23
LOG_SECONDS = 5


class Batch(NamedTuple):
    rows: np.ndarray  # positions among the pictures given
    names: list[str]
    pixels: np.ndarray


def decoded(pictures: Iterable[Picture], size: int, channels: int) -> Iterator[Batch]:
    """The pictures that can be read. After the last, one error names all that can't."""
    count = max(1, min(BATCH_IMAGES, BATCH_BYTES // (size * size * channels)))
    work = partial(decode_all, size=size, channels=channels)
    start, unreadable = 0, []
    for batch, (pixels, faults) in parallel_map(work, _batched(pictures, count)):
        names = [_name(picture, start + i) for i, picture in enumerate(batch)]
        unreadable += [f"  {names[i]}: {cause}" for i, cause in faults.items()]
        if good := [i for i in range(len(batch)) if i not in faults]:
            kept = pixels[good] if faults else pixels
            yield Batch(start + np.array(good), [names[i] for i in good], kept)
        start += len(batch)
    if unreadable:
        heading = f"{len(unreadable):,} of {start:,} images can't be read:"
        raise FedQuadError("\n".join([heading, *unreadable]))


def choose_shape(listing: Listing, size: int | None, channels: int | None) -> tuple[int, int]:
    """Fill in what is None. Each is a maximum over the images, and so also over sites."""
    side, depth = MIN_SIZE, 1
    if size is None or channels is None:
        batches = _batched(listing.samples or listing.pictures(), BATCH_IMAGES)
        for _, found in parallel_map(largest_shape, batches):
            side, depth = max(side, found[0]), max(depth, found[1])
            if (size or side >= AUTOMATIC_SIZE) and (channels or depth >= 3):
                break
    return size or min(side, AUTOMATIC_SIZE), channels or depth


def with_progress(batches: Iterable[Batch], total: int | None, doing: str) -> Iterator[Batch]:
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


def _batched(pictures: Iterable[Picture], count: int) -> Iterator[list[Picture]]:
    remaining = iter(pictures)
    while batch := list(islice(remaining, count)):
        yield batch


def _name(picture: Picture, row: int) -> str:
    if isinstance(picture, Packed):
        return picture.name
    return picture if isinstance(picture, str) else f"image {row}"
