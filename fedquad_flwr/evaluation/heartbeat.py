"""Progress in the log, from work that turns out to be slow."""

import logging
import time

log = logging.getLogger(__name__)

SECONDS = 10.0  # of silence


class Heartbeat:
    def __init__(self) -> None:
        self._began = self._said = time.monotonic()

    def say(self, progress: str) -> None:
        """Log it, unless the work began or last spoke only a moment ago."""
        if (now := time.monotonic()) >= self._said + SECONDS:
            self._said = now
            log.info("%s, after %.0f s", progress, now - self._began)
