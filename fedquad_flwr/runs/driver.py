"""One run from its first round to its results. It knows nothing of Flower."""

import logging
import platform
import time
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from fedquad_flwr import __version__
from fedquad_flwr.config.keys import filled_in
from fedquad_flwr.config.schema import Config
from fedquad_flwr.config.unused import refuse_partition_of_sites
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.history import History, check_not_trained_on
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.deployment.model_transfer import send_model
from fedquad_flwr.deployment.setup import set_up_deployment
from fedquad_flwr.errors import CannotResume, FedQuadError, describe
from fedquad_flwr.federation.local_only import local_only
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.server import FinalModel, Server
from fedquad_flwr.files import replacing_together, write_atomically
from fedquad_flwr.methods.build import check_terms
from fedquad_flwr.queries.messages import Link
from fedquad_flwr.runs import site_results
from fedquad_flwr.runs.advice import pretrained_advice
from fedquad_flwr.runs.checkpoint import Checkpoint
from fedquad_flwr.runs.earlier_file import keep_copy, read_copy
from fedquad_flwr.runs.final_model import results_of, save_final_model
from fedquad_flwr.runs.folder import CONFIG, HISTORY, INIT_HISTORY, MODEL, SUMMARY, RunFolder
from fedquad_flwr.runs.identity import deployed_data_id, simulated_data_id
from fedquad_flwr.runs.learning import poisoned_to_chance, why_untrained
from fedquad_flwr.runs.loggers import Loggers
from fedquad_flwr.runs.progress import Progress
from fedquad_flwr.runs.resuming import ROUNDS_ASKED, UNSCORED, check_resumable, has_ended
from fedquad_flwr.simulation.setup import set_up_simulation
from fedquad_flwr.tensors import under

log = logging.getLogger(__name__)

_PER_ROUND = ("accuracy", "auroc", "centres_accuracy", "separation", "embedding")
_REMEMBERED = ("quadruplet_share", "images", "bytes", "loss", "validation")  # of each round's line
MOST_TRAINED_ALONE = 100


def drive(cfg: Config, link: Link, label: str = "") -> dict[str, Any]:
    """Train into `cfg.output`, or with `cfg.resume` go on there. Returns the summary.

    A finished run keeps its model, scores, settings and status until new ones are all written.
    """
    folder = RunFolder(str(cfg.output))
    with folder.held():
        if not cfg.resume:
            folder.check_free()
            keep_copy(cfg, folder)
            folder.write_config(cfg)
        else:
            mode = "simulation" if link.simulated else "deployment"
            if (stored := folder.summary().get("mode", mode)) != mode:
                how = "server train DIR resume=RUN" if link.simulated else "resume RUN"
                raise FedQuadError(f"this run is a {stored}, and goes on only by `fedquad {how}`")
            if has_ended(cfg):
                return _send_to_absent_sites(cfg, link, folder)
            check_resumable(cfg)
        run = _Run(cfg, link, folder, label)
        try:
            return run.complete()
        except BaseException as error:
            with suppress(OSError):  # the disk may be full
                run.note_status("failed", error=describe(error))
            raise


def _send_to_absent_sites(cfg: Config, link: Link, folder: RunFolder) -> dict[str, Any]:
    """Bring a finished run's model to the sites that lack it."""
    summary, record = folder.summary(), None
    sites = summary.get("sites", {})
    if lacking := [name for name, site in sites.items() if not site.get("has_model", True)]:
        with suppress(CannotResume):  # the sites can be found without it
            record = folder.checkpoint_header().get("population")
        for name in send_model(cfg, link, folder.path / MODEL, lacking, record):
            sites[name]["has_model"] = True
        folder.write_summary(summary)
    return summary


class _Run:
    population: Population
    checkpoint: Checkpoint
    server: Server
    history: History | None = None  # in a simulation on the user's own images

    def __init__(self, cfg: Config, link: Link, folder: RunFolder, label: str) -> None:
        self.cfg, self.link, self.folder, self.label = cfg, link, folder, label
        self.started = time.perf_counter()
        self.lines: list[dict[str, Any]] = []
        earlier = folder.summary()
        lasting = earlier.keys() & {"rounds", "mode", "filled_in", "data_id", "privacy"}
        self.facts: dict[str, Any] = {"privacy": None} | {key: earlier[key] for key in lasting}
        self.finished = earlier.get("status") == "finished"
        if not earlier and not (folder.path / MODEL).exists():
            self.note_status("running")

    def complete(self) -> dict[str, Any]:
        self._prepare()
        server, notes = self.server, self.checkpoint.notes
        if done := server.state.round - (UNSCORED in notes):
            self.lines = list(map(_remembered, self.folder.read_rounds(done)))
            self.folder.keep_rounds(done)
        final, progress = None, Progress(self.label, self.cfg.rounds)
        with closing(Loggers(self.cfg, self.folder.path, done)) as loggers:
            while UNSCORED in notes or not server.done:
                line, final = self._play_round()
                progress.show(line)
                loggers.round(line)
            summary = self._finish(final)
            loggers.final(summary)
        return summary

    def note_status(self, status: str, **more: Any) -> None:
        if not self.finished:
            self.folder.write_summary(self._summary(status, **more))

    def _summary(self, status: str, **more: Any) -> dict[str, Any]:
        packages = {name: version(name) for name in ("flwr", "ray", "torch", "numpy")}
        versions = {"fedquad": __version__, "python": platform.python_version()} | packages
        if private := hasattr(self, "server") and self.server.private:
            self.facts["privacy"] = private.summary()
        return {"status": status} | self.facts | more | {"versions": versions}

    def _prepare(self) -> None:
        self.checkpoint = checkpoint = Checkpoint.load(self.folder.path)
        self.server = server = self._set_up()
        population = server.population
        if self.cfg.eval.local_only and len(population.sizes) > MOST_TRAINED_ALONE:
            raise FedQuadError(f"eval.local_only is for up to {MOST_TRAINED_ALONE} clients")
        images, first = int(population.sizes.sum()), not (self.label or self.cfg.resume)
        advice = pretrained_advice(self.cfg, population.spec, images, self.link.simulated)
        if advice and first:  # a sweep's runs have labels, and their methods are chosen already
            log.info("%s", advice)
        # Before the greeting, so that the workers start meanwhile.
        self.floor = server.scorer.untrained(server.replica) if self.cfg.eval.untrained else None
        population.greet()
        chosen = {*self.facts.get("filled_in", []), *filled_in(self.cfg, population.cfg)}
        self.facts["filled_in"] = sorted(chosen)
        self.population, self.cfg = population, population.cfg
        self.facts["rounds"] = checkpoint.state.round
        self._describe()
        self.note_status("running")
        if not self.finished:
            self.folder.write_config(self.cfg)
        if not self.link.simulated and not checkpoint.population:
            self._save()  # if round 1 is cut short, the sites must know the resumed run again
        log.info(
            "%s%s on %s images of %d classes, %s clients, %s in %s%s",
            self.label, self.cfg.method["name"], f"{self.facts['train_images']:,}",
            len(population.spec.classes), f"{len(population.sizes):,}", self.facts["device"],
            self.facts["precision"],
            f", going on after round {checkpoint.state.round}" if checkpoint.state.round else "",
        )  # fmt: skip

    def _set_up(self) -> Server:
        """Settings that a run has trained with are not called into question."""
        cfg, checkpoint, record = self.cfg, self.checkpoint, self.checkpoint.population
        earlier = read_copy(cfg, self.folder) if cfg.model.init else None
        server_of = partial(
            Server, state=checkpoint.state, client_states=checkpoint.clients,
            notes=checkpoint.notes, kept=checkpoint.kept, earlier=earlier, save=self._save,
        )  # fmt: skip
        if not record:
            check_terms(cfg.method)
        if not self.link.simulated:
            if not record:
                refuse_partition_of_sites(cfg.partition)
            return server_of(*set_up_deployment(cfg, self.link, record, earlier))
        history = History.read(self.folder.path / INIT_HISTORY)
        split = split_clients(cfg, load_dataset(cfg.data, history=history))
        if cfg.data.name == "custom":
            self.history = History.after(split.source, split.train, history)
        check_not_trained_on(cfg, split.source)
        if split.by_site and cfg.partition.name != "saved" and not record:
            refuse_partition_of_sites(cfg.partition)
        server = server_of(*set_up_simulation(cfg, split, self.link, record, earlier))
        self.facts["data_id"] = simulated_data_id(cfg, split.source)
        return server

    def _describe(self) -> None:
        population = self.population
        self.facts |= population.describe()
        self.facts |= {
            "classes": population.spec.classes,
            "train_images": int(population.sizes.sum()),
        }
        if not self.link.simulated:
            self.facts["data_id"] = deployed_data_id(population.record())

    def _play_round(self) -> tuple[dict[str, Any], FinalModel | None]:
        """The round's line, and the final model if that is this round's."""
        notes, final = self.checkpoint.notes, None
        if not (line := notes.get(UNSCORED)):
            line = self.server.play()
            if self.server.evaluation_due:  # scoring can take long, so the training is saved first
                notes[UNSCORED] = line
                self._save()
        self.lines.append(_remembered(line))
        if UNSCORED in notes:  # and until it is scored, since a private run saves meanwhile
            final = self._score(line)
            del notes[UNSCORED]
            self.lines[-1] = _remembered(line)
        # The line goes first: resuming cuts off one that has no checkpoint.
        if line["round"] == 1:
            self.folder.keep_rounds(0)
        self.folder.append_round(line)
        self._save()
        return line, final

    def _score(self, line: dict[str, Any]) -> FinalModel | None:
        state, notes = self.checkpoint.state, self.checkpoint.notes
        if self.server.scorer.validates:
            line["validation"] = self.server.validate()
        # Early stopping may end with an earlier round's model.
        last = state.round == self.cfg.rounds and notes.get("best_round") in (None, state.round)
        final = self.server.final_model() if last and not self._why_untrained() else None
        evaluation = final.evaluation if final else self.server.evaluate()
        line |= {key: evaluation.summary[key] for key in _PER_ROUND if key in evaluation.summary}
        return final

    def _save(self) -> None:
        self.checkpoint.population = self.population.record()
        self.checkpoint.notes[ROUNDS_ASKED] = self.cfg.rounds
        self.checkpoint.save(self.folder.path)
        self.facts["rounds"] = self.checkpoint.state.round

    def _lines_of_the_model(self) -> list[dict[str, Any]]:
        return self.lines[: self.checkpoint.notes.get("best_round")]

    def _why_untrained(self) -> str | None:
        if self.server.private:  # neither its loss nor its number of images is known
            return None
        weights = under("best", self.checkpoint.kept) or self.checkpoint.state.weights
        return why_untrained(self.cfg, self._lines_of_the_model(), self.server.initial, weights)

    def _finish(self, final: FinalModel | None) -> dict[str, Any]:
        if cause := self._why_untrained():
            raise CannotResume(cause)
        final = final or self.server.final_model()
        results = results_of(final, self.lines, self.checkpoint.notes) | {"untrained": self.floor}
        if self.server.scorer.validates and "validation" not in results:
            last = self._lines_of_the_model()[-1] if self.lines else {}
            results["validation"] = last.get("validation") or self.server.scorer.validate(
                self.server.model(self.checkpoint.state.weights)
            )
        self._add_site_results(final, results)
        if not self.lines:
            self.folder.keep_rounds(0)
        self._describe()
        summary = self._summary("finished", **results, seconds=time.perf_counter() - self.started)
        before = self.folder.summary()
        with replacing_together(self.folder.path, last=(MODEL, CONFIG, SUMMARY)) as staging:
            save_final_model(final, staging)
            site_results.save_own_models(final, staging)
            if self.history:
                write_atomically(staging / HISTORY, self.history.content())
            RunFolder(staging).write_config(self.cfg)
            RunFolder(staging).write_summary(summary)
        self.finished = True
        site_results.remove_outdated_models(before, final, self.folder.path)
        if words := poisoned_to_chance(self.cfg, summary):
            log.warning("%s%s", self.label, words)
        self._write_page()
        return summary

    def _add_site_results(self, final: FinalModel, results: dict[str, Any]) -> None:
        population = self.population
        if self.cfg.eval.local_only:
            sites = results.setdefault("sites", {})
            for client, scores in local_only(self.server, final, len(self.lines)).items():
                row = {"train_images": int(population.sizes[client])}
                sites.setdefault(population.key(client), row)["local_only"] = scores
        if self.cfg.model.own_heads:
            site_results.add_own_heads(results, final)
        for row in results.get("sites", {}).values():
            site_results.add_intervals(row)
        for client in range(min(len(population.sizes), MOST_TRAINED_ALONE)):
            if row := results.get("sites", {}).get(population.key(client), {}):
                words = site_results.site_in_words(row, self.facts | results)
                log.info("%s%s: %s", self.label, population.name(client), words)

    def _write_page(self) -> None:
        from fedquad_flwr.report.run_page import write_run_page

        try:
            write_run_page(self.folder.path)
        except (FedQuadError, OSError) as error:
            log.warning(
                "%sreport.html is not up to date (%s): `fedquad report` makes the page again",
                self.label, describe(error),
            )  # fmt: skip


def _remembered(line: dict[str, Any]) -> dict[str, Any]:
    return {key: line.get(key) for key in _REMEMBERED}
