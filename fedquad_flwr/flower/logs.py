"""Our log lines in Flower's stream, or in Ray's."""

import logging

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.terminal import log_to


def log_through_flower() -> None:
    log_to(*logging.getLogger("flwr").handlers)


def log_through_ray() -> None:
    """Ray passes a worker's standard error on to the server's."""
    from fedquad_flwr.client import device

    log_to(logging.StreamHandler())
    logging.getLogger(device.__name__).setLevel(logging.ERROR)  # the server has said why, once


def close_with(line: str) -> None:
    """Log the stream's last line. A failure is raised too, so that `flwr list` shows it."""
    logging.getLogger(__name__).info("FedQuad %s", line)
    logging.getLogger("flwr").addFilter(_says_more)
    if line.startswith("failed"):
        raise FedQuadError(line)


def _says_more(record: logging.LogRecord) -> bool:
    """Flower would follow our line with its traceback and "an unhandled exception occurred"."""
    if record.exc_info and isinstance(record.exc_info[1], FedQuadError):
        return False
    text = record.getMessage().strip()
    return bool(text) and not text.startswith("Exit Code")
