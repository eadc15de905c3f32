"""Progress in the log, from work that turns out to be slow."""

import logging
import time

log = logging.getLogger(__name__)

SECONDS = 10.0  # of silence


class Heartbeat:
    def __init__(self) -> None:
        self._began = self._said = time.monotonic()

    def say(self, progress: str, share: float = 0) -> None:
        """Log it, unless the work began or last spoke only a moment ago.

        With the `share` that is done, it also estimates the time to go.
        """
        if (now := time.monotonic()) >= self._said + SECONDS:
            self._said, spent = now, now - self._began
            to_go = f", with about {spent * (1 / share - 1):.0f} s to go" if share else ""
            log.info("%s, after %.0f s%s", progress, spent, to_go)
