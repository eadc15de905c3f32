"""Text on its way to a terminal. Names in it come from files and sites, and may hold anything."""

import logging
import re

# Control characters but tab and newline, marks that reorder or break a line, undecodable bytes.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)


def printable(text: str) -> str:
    r"""With whatever a terminal would obey spelled out, as `\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def log_to(*handlers: logging.Handler) -> None:
    """Send the package's log lines, made printable, to these handlers alone."""
    log = logging.getLogger("fedquad_flwr")
    log.handlers = [_Escaper(), *handlers]
    log.setLevel(logging.INFO)
    log.propagate = False


class _Escaper(logging.Handler):
    """Rewrites each record for the handlers after it. A logger's filter misses its children's."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = printable(self.format(record)), None
        record.exc_info = record.exc_text = record.stack_info = None  # now part of the message
