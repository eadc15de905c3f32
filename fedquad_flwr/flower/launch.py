"""A simulation in this process. `run_simulation` is deprecated, so only this module calls it."""

import logging
import os
import threading
from typing import Any

from fedquad_flwr.config.schema import Config


def simulate(runs: list[Config]) -> list[str]:
    """Returns a closing line for each run, which starts with its status."""
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")  # read on import
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    from fedquad_flwr.flower import engine
    from fedquad_flwr.flower.client import build_client_app
    from fedquad_flwr.flower.session import conduct

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    logging.getLogger("flwr").propagate = False
    server, ours, done = ServerApp(), engine.current, threading.Event()
    lines: list[str] = []

    @server.main()
    def main(grid: Any, context: Any) -> None:
        try:
            lines.extend(conduct(runs, grid, ours))
        finally:
            done.set()

    try:
        run_simulation(server, build_client_app(), max(cfg.runtime.nodes for cfg in runs))
    except KeyboardInterrupt:
        ours.stopped.set()
        done.wait()
        logging.getLogger(__name__).info("%s", "\n".join(lines[:1]))
        raise
    return lines
