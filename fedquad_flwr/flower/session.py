"""The runs of one ServerApp: one alone, or a sweep's on the same workers."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.serverapp import Grid

from fedquad_flwr.collector import collector_paused
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.splits.partition import DEFAULT_CLIENTS
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.federation.sampling import MOST_THREADS
from fedquad_flwr.hardware import cores
from fedquad_flwr.participation import clients_per_round
from fedquad_flwr.runs.resuming import what_is_left

if TYPE_CHECKING:
    from fedquad_flwr.flower.engine import Engine

log = logging.getLogger(__name__)

MOST_SIDE_BY_SIDE = 8


def run_all(runs: list[Config], grid: Grid, engine: "Engine | None") -> list[str]:
    """Carry out the runs. Returns a closing line for each, which starts with its status."""
    if engine and not engine.needs.done():
        from fedquad_flwr.flower.actors import Needs

        gpus = any(cfg.runtime.device != "cpu" for cfg in runs)
        # How many sites a user's data has is not known yet.
        busiest = max(_per_round(cfg) if cfg.clients else sys.maxsize for cfg in runs)
        at_once = busiest * min(len(runs), MOST_SIDE_BY_SIDE)
        widest = max(cfg.runtime.threads or min(cores(), MOST_THREADS) for cfg in runs)
        modules = _slow_modules(runs)
        engine.needs.set_result(Needs(runs[0].runtime.ray_address, gpus, at_once, widest, modules))
    if len(runs) == 1:
        return [_attempt(runs[0], grid, engine, "")]

    def attempt(number: int, cfg: Config) -> str:
        assert engine
        label = f"[{number}/{len(runs)} {Path(str(cfg.output)).name}] "
        if engine.stopped.is_set():
            return f"failed: interrupted before {cfg.output} began"
        line = _attempt(cfg, grid, engine, label)
        log.info("%s%s", label, line)
        return line

    assert engine
    with ThreadPoolExecutor(_side_by_side(runs, engine)) as threads:
        return list(threads.map(attempt, range(1, len(runs) + 1), runs))


def _attempt(cfg: Config, grid: Grid, engine: "Engine | None", label: str) -> str:
    # These import PyTorch, which takes as long as Ray takes to start meanwhile.
    with collector_paused():
        from fedquad_flwr.flower.transport import Transport
        from fedquad_flwr.runs.driver import drive
        from fedquad_flwr.runs.progress import scores_in_words

        for name in _slow_modules([cfg]):
            __import__(name)

    try:
        summary = drive(cfg, Transport(grid, engine), label)
    except Exception as error:
        if not isinstance(error, FedQuadError | OSError):
            log.exception("%sunexpected error", label)
        return f"failed: {describe(error).rstrip('.')}. {what_is_left(cfg, error)}"
    return f"finished: {scores_in_words(summary)}. Results are in {cfg.output}"


def _slow_modules(runs: list[Config]) -> tuple[str, ...]:
    return ("timm",) if any(cfg.model.backbone.startswith("timm/") for cfg in runs) else ()


def _side_by_side(runs: list[Config], engine: "Engine") -> int:
    """As many runs as it takes to fill the workers."""
    pool = engine.pool()

    def width(cfg: Config) -> int:
        if pool.on_gpus:
            return _per_round(cfg)
        threads = cfg.runtime.threads or min(max(1, cores() // _per_round(cfg)), MOST_THREADS)
        return _per_round(cfg) * threads

    room = len(pool.resources) if pool.on_gpus else pool.cores
    return min(max(1, room // max(map(width, runs))), MOST_SIDE_BY_SIDE)


def _per_round(cfg: Config) -> int:
    return clients_per_round(cfg.participation, cfg.clients or DEFAULT_CLIENTS)
