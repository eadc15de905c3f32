"""A sweep under a sweeper such as Optuna, which chooses its runs by their validation accuracy."""

import logging
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue

from fedquad_flwr.config.compose import Search, typed_settings
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.config.sweepers import Outcome
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.readers.sources import check_path
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.flower.launch import simulate
from fedquad_flwr.runs.earlier_file import with_earlier_model
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.jobs import digest, is_finished, place_in
from fedquad_flwr.terminal import printable

log = logging.getLogger(__name__)

VALIDATION = 0.1  # the share that is held out, without a val split or eval.validation


def run_search(search: Search, argv: list[str]) -> int:
    """Both the sweeper and Flower want to be the caller, so the sweeper gets a thread."""
    root = Path(search.output or f"outputs/search_{digest(argv)}").expanduser().resolve()
    trials, ended = _Trials(root, set(search.multirun.arguments)), Future[None]()

    def sweep() -> None:
        try:
            search.run(root, trials.score)
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)
        trials.batches.put([])

    def more(lines: list[str]) -> list[Config]:
        trials.closing_lines.put(lines)
        return trials.batches.get()

    threading.Thread(target=sweep, daemon=True).start()
    if first := trials.batches.get():
        simulate(first, more)
    if not ended.done():
        raise FedQuadError(f"the search was stopped. Its runs so far are in {root}")
    scored = {run: score for run, score in trials.outcomes.items() if isinstance(score, float)}
    if trials.outcomes and not scored:
        raise FedQuadError(f"no run of the search finished: {trials.outcomes.popitem()[1]}")
    if error := ended.exception():
        raise FedQuadError(describe(error)) from error
    if scored:
        best = max(scored, key=scored.__getitem__)
        log.info("The best validation accuracy is %.1f%%, in %s", scored[best], best)
    return close_sweep(len(scored), len(trials.outcomes) - len(scored), root)


def close_sweep(finished: int, failed: int, root: Path) -> int:
    """Print a sweep's last line, and return its exit code."""
    print(printable(f"FedQuad sweep: {finished} finished, {failed} failed. Results are in {root}"))
    return 1 if failed else 0


@dataclass
class _Trials:
    root: Path
    typed: set[str]
    batches: Queue[list[Config]] = field(default_factory=Queue)  # an empty one ends the search
    closing_lines: Queue[list[str]] = field(default_factory=Queue)
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by the run's folder

    def score(self, jobs: list[Job]) -> list[Outcome]:
        """Called by the sweeper. A run that it has asked for before is not trained again."""
        for job in jobs:
            check_path(job.cfg.data)
            if job.cfg.data.path and load_dataset(with_earlier_model(job).data).val:
                continue
            if "eval.validation" not in typed_settings(job.overrides):
                job.cfg.eval.validation = job.cfg.eval.validation or VALIDATION
            if not job.cfg.eval.validation:
                raise FedQuadError("a search goes by validation accuracy: set eval.validation=0.1")
        runs = place_in(self.root, jobs, self.typed)
        new = {str(cfg.output): cfg for cfg in runs if cfg.output not in self.outcomes}
        if left := {path: cfg for path, cfg in new.items() if not is_finished(cfg)}:
            self.batches.put(list(left.values()))
            for path, line in zip(left, self.closing_lines.get(), strict=True):
                if len(left) == 1:  # a batch of several has logged its own
                    log.info("%s", line)
                if line.startswith("failed"):
                    self.outcomes[path] = FedQuadError(line.removeprefix("failed: "))
        for path in new.keys() - self.outcomes.keys():
            self.outcomes[path] = _validation_accuracy(RunFolder(path))
        return [self.outcomes[str(cfg.output)] for cfg in runs]


def _validation_accuracy(folder: RunFolder) -> Outcome:
    summary = folder.summary()
    if "validation" not in summary:  # format 1 has it in the line of the model's round
        *_, summary = folder.read_rounds(summary.get("best_round", summary["rounds"]))
    if summary.get("validation") is None:
        return FedQuadError("it has too few validation images for a score: raise eval.validation")
    return float(summary["validation"])
