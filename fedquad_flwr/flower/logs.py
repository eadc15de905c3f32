"""Our log lines in Flower's stream."""

import logging


def log_through_flower() -> None:
    log = logging.getLogger("fedquad_flwr")
    log.handlers = list(logging.getLogger("flwr").handlers)
    log.setLevel(logging.INFO)
    log.propagate = False
