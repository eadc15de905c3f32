"""The ServerApp of `flwr run`: one run, from the override string in its run config."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedquad_flwr.config.compose import anchor_paths, compose, split_overrides
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.flower.logs import close_with, log_through_flower
from fedquad_flwr.flower.private_names import check_private_names
from fedquad_flwr.flower.prompt import prompt_directory
from fedquad_flwr.flower.session import run_all
from fedquad_flwr.hardware import keep_to_quota
from fedquad_flwr.runs.jobs import is_finished, place_run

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
    try:
        check_private_names()
        engine = _engine(grid)
        cfg = _settle(str(context.run_config.get("overrides", "")), grid, engine is not None)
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


def _settle(line: str, grid: Grid, simulated: bool) -> Config:
    """In a deployment, relative paths start at the SuperLink's directory."""
    folder: Path | None = Path.cwd()
    if simulated and grid.run.pending_at:
        typed = str(grid.run.override_config.get("overrides", ""))
        folder = prompt_directory(grid.run.pending_at, typed)
    overrides = split_overrides(line)
    # The default data set's shape is no guide to the sites' images.
    chosen = simulated or any(each.startswith("data=") for each in overrides)
    composed = compose(overrides if chosen else ["data=custom", *overrides], relative=True)
    if composed.runtime.nodes != 1:
        log.warning("runtime.nodes is not used: under `flwr run`, the federation has the nodes")
    if composed.runtime.ray_address and not simulated:
        log.warning("runtime.ray_address is not used: real sites train on their own machines")
    cfg = anchor_paths(composed, folder)
    return place_run(Job(cfg, overrides), (folder or Path.home() / "fedquad") / "outputs")
