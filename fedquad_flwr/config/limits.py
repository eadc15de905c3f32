"""The largest data that is accepted. docs/images.md states these."""

from fedquad_flwr.errors import FedQuadError

MIN_SIZE = 4  # the CNN halves an image twice
MAX_SIZE = 1024
MAX_CHANNELS = 16
MAX_PIXELS = 178_956_970  # of one image before resizing; Pillow's own limit
MAX_IMAGES = 5_000_000
MAX_CLASSES = 10_000
MAX_LABELS = 1000  # where an image may have several
MAX_LABEL_CELLS = 500_000_000  # images times such labels
MAX_CLIENTS = 1_000_000
MAX_SITES = 200  # real ones; the work of opening a sum grows with the cube of their number
HUGE = 1e19  # a stored value this large means that there is no data


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FedQuadError(f"the data has more {what} than the limit of {limit:,}")
