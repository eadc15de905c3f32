"""`fedquad train`: Hydra's command line, for one run or a sweep."""

import logging
from pathlib import Path

from fedquad_flwr.cli.sweeper import close_sweep, run_search
from fedquad_flwr.config.compose import Search, command_line
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.data.readers.sources import check_path
from fedquad_flwr.data.splits.validation_images import check_patience
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.launch import simulate
from fedquad_flwr.runs.jobs import is_finished, place_run, place_sweep
from fedquad_flwr.terminal import printable

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    jobs = command_line(argv)
    if isinstance(jobs, Search):
        return run_search(jobs, argv)
    if not jobs:  # Hydra has printed what was asked for
        return 0
    if jobs[0].swept:
        return _sweep(jobs)
    run_one(jobs[0])
    return 0


def run_one(job: Job) -> Config:
    """Train, or go on with a run. Returns its settings, with the folder in `output`."""
    if not job.cfg.resume:
        _check_data(job.cfg)
    cfg = place_run(job, Path.cwd() / "outputs")
    if is_finished(cfg):
        print(printable(f"FedQuad finished already. Results are in {cfg.output}"))
        return cfg
    [line] = _simulate([cfg])
    if line.startswith("failed"):
        raise FedQuadError(line.removeprefix("failed: "))
    print(printable(f"FedQuad {line}"))
    return cfg


def _check_data(cfg: Config) -> None:
    check_path(cfg.data)
    check_patience(cfg, bool(cfg.eval.validation or cfg.data.path))  # files may have a val split


def _sweep(jobs: list[Job]) -> int:
    for job in jobs:
        _check_data(job.cfg)
    root, runs = place_sweep(jobs, Path.cwd() / "outputs")
    left = [cfg for cfg in runs if not is_finished(cfg)]
    log.info("sweep of %d runs, %d of them finished before", len(runs), len(runs) - len(left))
    failed = [line for line in _simulate(left) if line.startswith("failed")]
    for line in failed:
        log.error("%s", line)
    return close_sweep(len(runs) - len(failed), len(failed), root)


def _simulate(runs: list[Config]) -> list[str]:
    if len({cfg.runtime.ray_address for cfg in runs}) > 1:
        raise FedQuadError("a sweep has one runtime.ray_address")
    return simulate(runs) if runs else []
