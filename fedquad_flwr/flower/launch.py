"""A simulation in this process. `run_simulation` is deprecated, so only this module calls it."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fedquad_flwr.collector import collector_paused
from fedquad_flwr.config.schema import Config

log = logging.getLogger(__name__)

STOP_SECONDS = 10  # that a run gets to note its interruption


def simulate(
    runs: list[Config], more: Callable[[list[str]], list[Config]] | None = None
) -> list[str]:
    """Returns a closing line for each run, which starts with its status.

    `more` gets the closing lines of a batch of runs, and gives the next batch or an empty one.
    """
    # These are read on import.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # no stack dump on SIGTERM
    with collector_paused():
        from flwr.serverapp import ServerApp
        from flwr.simulation import run_simulation

        from fedquad_flwr.flower.client import build_client_app

        client = build_client_app()  # it prepares for Ray, which the next line imports
        from fedquad_flwr.flower import engine
        from fedquad_flwr.flower.session import run_all

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    logging.getLogger("flwr").propagate = False
    server, ours, done = ServerApp(), engine.current, threading.Event()
    lines: list[str] = []

    @server.main()
    def main(grid: Any, context: Any) -> None:
        try:
            batch = runs
            while batch:
                ended = run_all(batch, grid, ours)
                lines.extend(ended)
                batch = more(ended) if more and not ours.stopped.is_set() else []
        finally:
            done.set()

    try:
        with _sigterm_exits():
            run_simulation(server, client, max(cfg.runtime.nodes for cfg in runs))
    except (KeyboardInterrupt, SystemExit) as stop:
        ours.stopped.set()
        code = 128 + (signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT)
        if not done.wait(STOP_SECONDS):
            # A thread that decodes or scores can't be stopped. Every write of a run is atomic.
            log.info("failed: interrupted.")
            os._exit(code)
        log.info("%s", "\n".join(lines[:1]))
        if isinstance(stop, SystemExit):  # while Ray starts, its own handler sets another code
            stop.code = code
        raise
    return lines


@contextmanager
def _sigterm_exits() -> Iterator[None]:
    """Schedulers and containers stop a job with SIGTERM. It then unwinds as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
