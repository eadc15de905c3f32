"""One run from its first round to its results. It knows nothing of Flower."""

import logging
import platform
import time
from contextlib import closing, suppress
from importlib.metadata import version
from typing import Any

import numpy as np

from fedquad_flwr import __version__
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.partition import split_clients
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.federation.alone import local_only
from fedquad_flwr.federation.coordinator import Coordinator
from fedquad_flwr.federation.messages import Link
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sites import Sites
from fedquad_flwr.federation.surveys import whitened
from fedquad_flwr.federation.virtual import VirtualClients
from fedquad_flwr.runs.checkpoint import Checkpoint
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.jobs import filled_in
from fedquad_flwr.runs.progress import Progress
from fedquad_flwr.runs.shipped import Shipped, ship
from fedquad_flwr.tensors import nest

log = logging.getLogger(__name__)

_PER_ROUND = ("accuracy", "centres_accuracy", "separation", "embedding")
MOST_TRAINED_ALONE = 100


def drive(cfg: Config, link: Link, label: str = "") -> dict[str, Any]:
    """Train into `cfg.output`, or with `cfg.resume` go on there. Returns the summary."""
    folder = RunFolder(str(cfg.output))
    with folder.held():
        if not cfg.resume:
            folder.check_free()
            folder.write_config(cfg)
        run = _Run(cfg, link, folder, label)
        try:
            return run.complete()
        except BaseException as error:
            # A finished run stays finished if going on with it fails before any change.
            if folder.summary().get("status") != "finished":
                with suppress(OSError):  # the disk may be full
                    run.write_summary("failed", error=describe(error))
            raise


class _Run:
    population: Population
    checkpoint: Checkpoint

    def __init__(self, cfg: Config, link: Link, folder: RunFolder, label: str) -> None:
        self.cfg, self.link, self.folder, self.label = cfg, link, folder, label
        self.started = time.perf_counter()
        earlier = folder.summary()
        self.facts = {key: earlier[key] for key in earlier.keys() & {"rounds", "mode", "filled_in"}}
        if not earlier:
            self.write_summary("running")

    def complete(self) -> dict[str, Any]:
        self._prepare()
        cfg, state = self.cfg, self.checkpoint.state
        lines = self.folder.keep_rounds(state.round) if state.round else []
        board = self.folder.path / "tensorboard" if cfg.tensorboard else None
        if cfg.model.whiten and cfg.rounds and not state.round:
            traffic = self.checkpoint.notes["whitening_bytes"] = {}
            state.weights = whitened(self.population, self.link, state.weights, traffic)
        final = None
        with closing(Progress(self.label, cfg.rounds, board, state.round)) as progress:
            while state.round < cfg.rounds and not self._out_of_patience():
                line, final = self._play_round()
                self._commit(line)
                progress.show(line)
                lines.append({key: line[key] for key in ("quadruplet_share", "images", "bytes")})
        return self._finish(final, lines)

    def write_summary(self, status: str, **more: Any) -> dict[str, Any]:
        packages = {name: version(name) for name in ("flwr", "ray", "torch", "numpy")}
        versions = {"fedquad": __version__, "python": platform.python_version()} | packages
        summary = {"status": status} | self.facts | more | {"versions": versions}
        self.folder.write_summary(summary)
        return summary

    def _prepare(self) -> None:
        mode = "simulation" if self.link.simulated else "deployment"
        if self.facts.get("mode", mode) != mode:
            raise FedQuadError(f"this run is a {self.facts['mode']}, and goes on only as one")
        self.checkpoint = checkpoint = Checkpoint.load(self.folder.path)
        if self.cfg.rounds < checkpoint.state.round:
            raise FedQuadError(f"rounds={self.cfg.rounds}, but {checkpoint.state.round} are done")
        population: Population
        if self.link.simulated:
            split = split_clients(self.cfg, load_dataset(self.cfg.data))
            population = VirtualClients(self.cfg, split, self.link, checkpoint.population)
        else:
            population = Sites(self.cfg, self.link, checkpoint.population)
        if self.cfg.eval.local_only and len(population.sizes) > MOST_TRAINED_ALONE:
            raise FedQuadError(f"eval.local_only is for up to {MOST_TRAINED_ALONE} clients")
        self.initial = population.replica.weights()
        checkpoint.state.weights = checkpoint.state.weights or self.initial
        # Before the greeting, so that the workers start meanwhile.
        self.floor = population.untrained() if self.cfg.eval.untrained else None
        population.greet()
        chosen = {*self.facts.get("filled_in", []), *filled_in(self.cfg, population.cfg)}
        self.facts["filled_in"] = sorted(chosen)
        self.population, self.cfg = population, population.cfg
        self.facts["rounds"] = checkpoint.state.round
        self._describe()
        self.write_summary("running")
        self.folder.write_config(self.cfg)
        log.info(
            "%s%s on %s images of %d classes, %s clients, %s in %s%s",
            self.label, self.cfg.method["name"], f"{self.facts['train_images']:,}",
            len(population.spec.classes), f"{len(population.sizes):,}", self.facts["device"],
            self.facts["precision"],
            f", going on after round {checkpoint.state.round}" if checkpoint.state.round else "",
        )  # fmt: skip

    def _describe(self) -> None:
        population = self.population
        self.facts |= population.describe()
        self.facts |= {
            "classes": population.spec.classes,
            "train_images": int(population.sizes.sum()),
        }

    def _play_round(self) -> tuple[dict[str, Any], Shipped | None]:
        """The round's line, and the final model if that is this round's."""
        settings, state, kept = self.cfg.eval, self.checkpoint.state, self.checkpoint.kept
        last = state.round + 1 == self.cfg.rounds
        due = last or (settings.every > 0 and (state.round + 1) % settings.every == 0)
        self.population.refresh()
        clients, measure = self.checkpoint.clients, due and settings.local_models
        line = self.link.play(Coordinator(self.population, state, clients, measure))
        self._note_clients(line)
        if not due:
            return line, None
        if settings.validation:
            line["validation"] = self._validate()
        # Early stopping may ship an earlier round's model.
        if last and self.checkpoint.notes.get("best_round") in (None, state.round):
            shipped = ship(self.population, self.link, self.checkpoint)
            evaluation = shipped.evaluation
        else:
            shipped = None
            evaluation = self.population.evaluate(state.weights, False, kept.get("centres"))
            if evaluation.test_centres is not None:
                kept["centres"] = evaluation.test_centres
        line |= {key: evaluation.summary[key] for key in _PER_ROUND if key in evaluation.summary}
        return line, shipped

    def _note_clients(self, line: dict[str, Any]) -> None:
        notes = self.checkpoint.notes
        notes["trained"] = sorted({*notes.get("trained", []), *line["clients"]})

    def _validate(self) -> float:
        state, notes = self.checkpoint.state, self.checkpoint.notes
        accuracy = self.population.validate(state.weights)
        notes["waited"] = notes.get("waited", 0) + 1
        if self.cfg.eval.patience and accuracy > notes.get("best", -1):
            notes |= {"best": accuracy, "best_round": state.round, "waited": 0}
            self.checkpoint.kept |= nest("best", state.weights)
        return accuracy

    def _out_of_patience(self) -> bool:
        return self.checkpoint.notes.get("waited", 0) >= (self.cfg.eval.patience or np.inf)

    def _commit(self, line: dict[str, Any]) -> None:
        """The line goes first: resuming cuts off one that has no checkpoint."""
        if line["round"] == 1:
            self.folder.keep_rounds(0)
        self.folder.append_round(line)
        self.checkpoint.population = self.population.record()
        self.checkpoint.save(self.folder.path)
        self.facts["rounds"] = line["round"]

    def _finish(self, shipped: Shipped | None, lines: list[dict[str, Any]]) -> dict[str, Any]:
        from fedquad_flwr.report.run_page import write_run_page

        population, rounds = self.population, self.checkpoint.state.round
        shipped = shipped or ship(population, self.link, self.checkpoint)
        results = shipped.results(lines, self.checkpoint.notes)
        results["untrained"] = self.floor
        if self.cfg.eval.local_only:
            sites = results.setdefault("sites", {})
            for client, scores in local_only(population, self.link, self.initial, rounds).items():
                row = {"train_images": int(population.sizes[client])}
                sites.setdefault(population.key(client), row)["local_only"] = scores
                found = [f"{v:.1f}% on {k} test images" for k, v in scores.items() if v is not None]
                log.info("%s%s alone: %s", self.label, population.name(client), ", ".join(found))
        shipped.save(self.folder.path)
        if not rounds:
            self.folder.keep_rounds(0)
        self._describe()
        seconds = time.perf_counter() - self.started
        summary = self.write_summary("finished", **results, seconds=seconds)
        write_run_page(self.folder.path)
        return summary
