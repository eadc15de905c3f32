"""Real sites, as the server sees them. It holds no images, and gets counts."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import scores
from fedquad_flwr.federation.messages import Link, Task
from fedquad_flwr.federation.population import Evaluation, Population, model_spec, positive_class
from fedquad_flwr.federation.roster import Roster
from fedquad_flwr.federation.selection import threads_per_client
from fedquad_flwr.federation.statistics import class_means
from fedquad_flwr.federation.sums import BadUpdate, WeightedSum
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors, nest

log = logging.getLogger(__name__)

ROUND_TIMEOUT = 3600.0


class Sites(Population):
    def __init__(self, cfg: Config, link: Link, record: dict[str, Any] | None = None) -> None:
        if cfg.eval.local_models:
            raise FedQuadError("eval.local_models needs pooled test images, so only a simulation")
        self.link, self.timeout = link, cfg.faults.round_timeout or ROUND_TIMEOUT
        self.roster = Roster(cfg, link, self.timeout)
        if record:
            self.spec = ModelSpec.from_json(record["spec"])
            self.roster.reassemble(self.spec, record["sites"])
        else:
            self.spec = model_spec(cfg, *self.roster.assemble())
            self.roster.spec = self.spec
        shape = {"size": self.spec.size, "channels": self.spec.channels}
        data = replace(cfg.data, name="custom", path=None, **shape)  # type: ignore[arg-type]
        self.cfg = replace(cfg, data=data, clients=cfg.clients or len(self.roster.sites))
        self._positive = positive_class(cfg, self.spec.classes)
        self.replica = self.initial_replica(self.spec)
        self._count()

    def refresh(self) -> None:
        self.roster.admit()
        self._count()

    def groups(self, clients: list[int], model_bytes: int) -> list[list[int]]:
        return [[client] for client in clients]

    def address(self, task: Task) -> Task | None:
        site = self.roster.sites[task.clients[0]]
        if site.node is None:
            return None
        shared = sum(other.machine == site.machine for other in self.roster.sites) > 1
        # Sites on one machine share its cores, as they would in a simulation.
        threads = threads_per_client(self.cfg, self.sizes, site.cores) if shared else site.cores
        runtime = replace(
            task.cfg.runtime,
            threads=task.cfg.runtime.threads or threads,
            device=site.device,
            precision=site.precision,
        )
        return replace(task, cfg=replace(task.cfg, runtime=runtime), node=site.node)

    def evaluate(self, weights: Tensors, final: bool, previous: Tensor | None) -> Evaluation:
        details: dict[str, Any] = {"positive": self._positive}
        if final:
            details["final"] = Path(str(self.cfg.output)).name
        centres, counts = self._score(weights, self._everyone, details)
        total = self._total(counts, "confusion")
        summary = scores.accuracies({"head": total} if self.spec.head else {})
        summary |= {"separation": None, "embedding": None}
        if not self.spec.head:
            summary["centres_accuracy"] = scores.accuracy(total)
        if final and len(self.spec.classes) == 2:
            area = scores.auroc_from_histograms(self._total(counts, "histograms"))
            summary["binary"] = scores.binary_scores(total, area, self._positive, self.spec.classes)
        summary["sites"] = {
            site.name: {
                "train_images": site.train_images,
                "test_images": site.test_images,
                "accuracy": scores.accuracy(counts[n]["confusion"]) if n in counts else None,
                "has_model": final and n in counts,
            }
            for n, site in enumerate(self.roster.sites)
        }
        analysis = {f"confusion_{'head' if self.spec.head else 'centres'}": total.numpy()}
        return Evaluation(summary, analysis, train_centres=centres)

    def validate(self, weights: Tensors) -> float:
        _, counts = self._score(weights, self._everyone, {"validation": True})
        return scores.accuracy(self._total(counts, "confusion")) or 0.0

    def score_alone(self, client: int, weights: Tensors) -> dict[str, float | None]:
        """One site's model is never sent to another."""
        _, counts = self._score(weights, [client], {})
        return {"own": scores.accuracy(self._total(counts, "confusion")), "all": None}

    def describe(self) -> dict[str, Any]:
        sites = self.roster.sites
        return {
            "mode": "deployment",
            "test_images": sum(site.test_images for site in sites),
            "device": ", ".join(sorted({site.device for site in sites})),
            "precision": ", ".join(sorted({site.precision for site in sites})),
            "min_class_count": min(site.min_class_count for site in sites),
            "site_names": [site.name for site in sites],
        }

    def record(self) -> dict[str, Any]:
        return self.roster.record()

    def key(self, client: int) -> str:
        return self.roster.sites[client].name

    @property
    def _everyone(self) -> list[int]:
        return list(range(len(self.sizes)))

    def _count(self) -> None:
        self.sizes = np.array([site.train_images for site in self.roster.sites])

    def _score(
        self, weights: Tensors, clients: list[int], details: dict[str, Any]
    ) -> tuple[Tensor | None, dict[int, Tensors]]:
        """A model without a head first needs the class centres."""
        self.refresh()
        tensors, classes = nest("weights", weights), len(self.spec.classes)
        if not self.spec.head:
            tensors["centres"] = self._centres(tensors, clients)
        shapes = {"confusion": (classes, classes), "histograms": (2, scores.BINS)}
        counts = {}
        for client, found in self._ask("score", clients, details, tensors).items():
            if "confusion" in found and all(shapes.get(n) == t.shape for n, t in found.items()):
                counts[client] = found
            else:
                log.warning("%s is left out of the scores: wrong shapes", self.name(client))
        return tensors.get("centres"), counts

    def _centres(self, weights: Tensors, clients: list[int]) -> Tensor:
        total = WeightedSum(int(self.sizes.sum()))
        for client, released in self._ask("centres", clients, {}, weights).items():
            try:
                total.add(released, int(self.sizes[client]))
            except BadUpdate as error:
                log.warning("%s is left out of the class centres: %s", self.name(client), error)
        if not total.images:
            raise FedQuadError("no site delivered class centres")
        return class_means(total.mean())["centres"]

    def _ask(
        self, kind: str, clients: list[int], details: dict[str, Any], tensors: Tensors
    ) -> dict[int, Tensors]:
        tasks = [Task(kind, self.cfg, self.spec, 0, [each], details, tensors) for each in clients]
        answers, reasons = {}, dict.fromkeys(clients, "not connected")
        for task, reply in self.link.exchange(filter(None, map(self.address, tasks)), self.timeout):
            if reply.error is None:
                answers[task.clients[0]] = reply.tensors
            reasons[task.clients[0]] = str(reply.error)
        for client in sorted(reasons.keys() - answers.keys()):
            log.warning("%s is left out of the scores: %s", self.name(client), reasons[client])
        return answers

    def _total(self, counts: dict[int, Tensors], name: str) -> Tensor:
        shape = (2, scores.BINS) if name == "histograms" else (len(self.spec.classes),) * 2
        zero = torch.zeros(shape, dtype=torch.int64)
        return sum((each[name].long() for each in counts.values() if name in each), zero)
