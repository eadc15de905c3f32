"""The ServerApp of `flwr run`: one run, from the override string in its run config."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedquad_flwr.allocator import keep_all_freed_memory
from fedquad_flwr.config.compose import anchor_paths, compose, split_overrides
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.flower.logs import close_with, log_through_flower
from fedquad_flwr.flower.private_names import check_private_names
from fedquad_flwr.flower.prompt import prompt_directory
from fedquad_flwr.flower.session import run_all
from fedquad_flwr.hardware import keep_to_quota
from fedquad_flwr.runs.jobs import is_finished, place_run
from fedquad_flwr.runs.submissions import place_submitted

if TYPE_CHECKING:
    from fedquad_flwr.flower.engine import Engine

log = logging.getLogger(__name__)


def build_server_app() -> ServerApp:
    keep_to_quota()
    app = ServerApp()
    app.main()(_main)
    return app


def _main(grid: Grid, context: Context) -> None:
    log_through_flower()
    if type(grid).__name__ == "HttpGrid":  # real sites, and a process that ends with the run
        keep_all_freed_memory()
    try:
        check_private_names()
        engine = _engine(grid)
        overrides = str(context.run_config.get("overrides", ""))
        submission = str(context.run_config.get("submission", context.run_id))
        cfg = _settle(overrides, grid, engine is not None, submission)
        if is_finished(cfg):
            line = f"finished already. Results are in {cfg.output}"
        else:
            [line] = run_all([cfg], grid, engine)
    except (FedQuadError, OSError) as error:
        line = f"failed: {describe(error)}"
    close_with(line)


def _engine(grid: Grid) -> "Engine | None":
    if type(grid).__name__ != "InMemoryGrid":
        return None
    from fedquad_flwr.flower import engine

    return engine.current


def _settle(line: str, grid: Grid, simulated: bool, submission: str = "") -> Config:
    overrides = split_overrides(line)
    cfg = (
        _place_simulation(overrides, grid) if simulated else place_submitted(submission, overrides)
    )
    if cfg.runtime.nodes != 1:
        log.warning("runtime.nodes is not used: under `flwr run`, the federation has the nodes")
    if cfg.runtime.ray_address and not simulated:
        log.warning("runtime.ray_address is not used: real sites train on their own machines")
    return cfg


def _place_simulation(overrides: list[str], grid: Grid) -> Config:
    folder: Path | None = Path.cwd()
    if grid.run.pending_at:
        typed = str(grid.run.override_config.get("overrides", ""))
        folder = prompt_directory(grid.run.pending_at, typed)
    cfg = anchor_paths(compose(overrides, relative=True), folder)
    return place_run(Job(cfg, overrides), (folder or Path.home() / "fedquad") / "outputs")
