"""The largest data that is accepted. docs/images.md states these."""

from fedquad_flwr.errors import FedQuadError

MIN_SIZE = 4  # the CNN halves an image twice
MAX_SIZE = 1024
MAX_CHANNELS = 16
MAX_PIXELS = 178_956_970  # of one image before resizing; Pillow's own limit
MAX_IMAGES = 5_000_000
MAX_CLASSES = 10_000


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FedQuadError(f"the data has more {what} than the limit of {limit:,}")


def check_shape(size: int | None, channels: int | None) -> None:
    if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
        raise FedQuadError(f"data.size must be from {MIN_SIZE} to {MAX_SIZE}, not {size}")
    if channels is not None and not 1 <= channels <= MAX_CHANNELS:
        raise FedQuadError(f"data.channels must be from 1 to {MAX_CHANNELS}, not {channels}")
