"""Real sites, as the server sees them. It holds no images, and gets counts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import calibration, metrics
from fedquad_flwr.federation.messages import Link, Reply, Task
from fedquad_flwr.federation.population import Evaluation, Population, model_spec, positive_class
from fedquad_flwr.federation.roster import Roster
from fedquad_flwr.federation.selection import MOST_THREADS, threads_per_client
from fedquad_flwr.federation.statistics import class_means, release
from fedquad_flwr.federation.sums import BadUpdate, WeightedSum
from fedquad_flwr.federation.vetting import (
    Rehearsal,
    check_confidence_sums,
    check_counts,
    check_shapes,
    check_shares,
)
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors, nest, under

log = logging.getLogger(__name__)


class Sites(Population):
    def __init__(self, cfg: Config, link: Link, record: dict[str, Any] | None = None) -> None:
        if cfg.eval.local_models:
            raise FedQuadError("eval.local_models needs pooled test images, so only a simulation")
        if cfg.data.path:
            log.warning("data.path is not used: each site names its own images")
        self.link, self.roster = link, Roster(cfg, link)
        self.timeout = self.roster.timeout
        if record:
            self.spec = ModelSpec.from_json(record["spec"])
            self.roster.reassemble(self.spec, record)
        else:
            self.spec = model_spec(cfg, *self.roster.assemble())
            self.roster.spec = self.spec
        shape = {"size": self.spec.size, "channels": self.spec.channels}
        data = replace(cfg.data, name="custom", path=None, **shape)  # type: ignore[arg-type]
        self.cfg = replace(
            cfg, data=data, eval=self.roster.cfg.eval, clients=cfg.clients or len(self.roster.sites)
        )
        self._positive = positive_class(cfg, self.spec.classes)
        self.replica = self.initial_replica(self.spec)
        self._rehearsal = Rehearsal(cfg, self.spec)
        self._without_centre: list[str] = []
        self._count()

    def greet(self) -> None:
        for site in self.roster.sites:
            log.info(
                "site %r: %s training and %s test images, %s in %s",
                site.name, f"{site.train_images:,}", f"{site.test_images:,}", site.device,
                site.precision,
            )  # fmt: skip

    def refresh(self) -> None:
        self.roster.admit()
        self._count()

    def groups(self, clients: list[int], most: int) -> list[list[int]]:
        return [[client] for client in clients]

    def address(self, task: Task) -> Task | None:
        site = self.roster.sites[task.clients[0]]
        if site.node is None:
            return None
        shared = sum(other.machine == site.machine for other in self.roster.sites) > 1
        # Sites on one machine share its cores, as they would in a simulation.
        alone = min(site.cores, MOST_THREADS)
        threads = threads_per_client(self.cfg, self.sizes, site.cores) if shared else alone
        runtime = replace(
            task.cfg.runtime,
            threads=task.cfg.runtime.threads or threads,
            device=site.device,
            precision=site.precision,
        )
        cfg, details = replace(task.cfg, runtime=runtime), task.details | {"run": self.roster.run}
        return replace(task, cfg=cfg, details=details, node=site.node)

    def inspect(self, task: Task, reply: Reply, sent: Tensors) -> None:
        [client] = task.clients
        self._rehearsal.check(under("update", reply.tensors), task.round, sent)
        if state := under(f"state/{client}", reply.tensors):
            check_shapes(state, {"ticket": ()})
        if reply.details.get("lost_state"):
            log.warning("%s has lost its client state, and began it anew", self.name(client))

    def evaluate(
        self, weights: Tensors, final: bool, previous: Tensor | None, unseen: Sequence[int] = ()
    ) -> Evaluation:
        model = self._classifier(weights)
        details: dict[str, Any] = {}
        if final:
            found = self.calibrate(unseen, partial(self._confidence_sums, model))
            details["calibration"] = found
            details["final"] = Path(str(self.cfg.output)).name
        counts = self._score_everywhere(model, details)
        total = {name: self._total(counts, name) for name in next(iter(counts.values())).tensors}
        summary = metrics.summarise(total, self.spec, self._positive, self.cfg.eval.scores)
        summary |= {"separation": None, "embedding": None}
        if final:
            summary["calibration"] = found
        summary["sites"] = {
            site.name: {
                "train_images": site.train_images,
                "test_images": site.test_images,
                "accuracy": metrics.accuracy(counts[n].tensors["confusion"])
                if n in counts
                else None,
                "has_model": n in counts and counts[n].details.get("stored") is True,
            }
            for n, site in enumerate(self.roster.sites)
        }
        for name, row in summary["sites"].items():
            if final and not row["has_model"]:
                log.warning("site %r lacks the final model: resume the run to send it again", name)
        analysis = {
            f"confusion_{'head' if self.spec.head else 'centres'}": total["confusion"].numpy()
        }
        return Evaluation(summary, analysis, train_centres=model.get("centres"))

    def reserved_images(self) -> int:
        return sum(site.reserved_images for site in self.roster.sites)

    def validate(self, weights: Tensors) -> float:
        counts = self._score_everywhere(self._classifier(weights), {"validation": True})
        return metrics.accuracy(self._total(counts, "confusion")) or 0.0

    def score_alone(self, client: int, weights: Tensors) -> dict[str, float | None]:
        """One site's model is never sent to another."""
        tensors = nest("weights", weights)
        if not self.spec.head:
            tensors["centres"] = self._centres(tensors, [client])
        counts = self._score(tensors, [client], {})
        own = metrics.accuracy(counts[client].tensors["confusion"]) if counts else None
        return {"own": own, "all": None}

    def describe(self) -> dict[str, Any]:
        sites = self.roster.sites
        return {
            "mode": "deployment",
            "test_images": sum(site.test_images for site in sites),
            "device": ", ".join(sorted({site.device for site in sites})),
            "precision": ", ".join(sorted({site.precision for site in sites})),
            "min_class_count": min(site.min_class_count for site in sites),
            "site_names": [site.name for site in sites],
            "left_out": self.roster.left_out,
        }

    def record(self) -> dict[str, Any]:
        return self.roster.record()

    def key(self, client: int) -> str:
        return self.roster.sites[client].name

    def _count(self) -> None:
        self.sizes = np.array([site.train_images for site in self.roster.sites])

    def _classifier(self, weights: Tensors) -> Tensors:
        """What a site needs to classify: the weights, and without a head the class centres."""
        self.refresh()
        model = nest("weights", weights)
        if not self.spec.head:
            model["centres"] = self._centres(model, list(range(len(self.sizes))))
            self._check_centres(model["centres"])
        return model

    def _score_everywhere(self, model: Tensors, details: dict[str, Any]) -> dict[int, Reply]:
        everyone = list(range(len(self.sizes)))
        counts = self._score(model, everyone, details)
        if len(counts) < self.roster.quorum:
            raise FedQuadError(
                f"{len(counts)} of {len(everyone)} sites scored the model, and the quorum is "
                f"{self.roster.quorum}"
            )
        return counts

    def _score(
        self, tensors: Tensors, clients: list[int], details: dict[str, Any]
    ) -> dict[int, Reply]:
        def take(client: int, counts: Tensors) -> None:
            site = self.roster.sites[client]
            images = site.validation_images if details.get("validation") else site.test_images
            check_counts(counts, len(self.spec.classes), "final" in details, images)

        if "centres" in tensors and tensors["centres"].isnan().all():
            return {}
        return self._ask("score", clients, details, tensors, take)

    def _confidence_sums(self, model: Tensors, clients: Sequence[int] | None) -> Tensors:
        """Of these sites' training images, or for None of all sites' reserved images."""
        sites, details = self.roster.sites, {"reserved": clients is None}
        if clients is None:
            # A few validation images may only now be enough to release, beside held-out ones.
            most = {
                n: s.reserved_images + s.min_class_count
                for n, s in enumerate(sites)
                if s.reserved_images
            }
        else:
            most = {client: sites[client].train_images for client in clients}

        def take(client: int, sums: Tensors) -> None:
            check_confidence_sums(sums, most[client])

        replies = self._ask("calibrate", list(most), details, model, take).values()
        return calibration.total(
            [each.tensors for each in replies], calibration.no_confidence_sums()
        )

    def _centres(self, weights: Tensors, clients: list[int]) -> Tensor:
        """A row of NaN for a class that nobody released."""
        total = WeightedSum(int(self.sizes.sum()))
        rows = {"centres": torch.zeros(1, self.spec.embedding)}
        nothing = release(rows, torch.tensor([0]), len(self.spec.classes), min_count=2)

        def take(client: int, released: Tensors) -> None:
            check_shapes(released, {name: tuple(each.shape) for name, each in nothing.items()})
            check_shares(released)
            total.add(released, int(self.sizes[client]))

        self._ask("centres", clients, {}, weights, take)
        return class_means(total.mean() if total.images else nothing)["centres"]

    def _check_centres(self, centres: Tensor) -> None:
        absent = centres.isnan().any(1).tolist()
        names = [name for name, lacks in zip(self.spec.classes, absent, strict=True) if lacks]
        why = "no site that answered has privacy.min_class_count images"
        if all(absent):
            raise FedQuadError(f"a method without a head needs class centres, but {why} of a class")
        if names and names != self._without_centre:
            log.warning("%s can never be predicted: %s of each", some(names), why)
        self._without_centre = names

    def _ask(
        self,
        kind: str,
        clients: list[int],
        details: dict[str, Any],
        tensors: Tensors,
        take: Callable[[int, Tensors], None],
    ) -> dict[int, Reply]:
        """The replies that `take` doesn't refuse."""
        tasks = [Task(kind, self.cfg, self.spec, 0, [each], details, tensors) for each in clients]
        answers, reasons = {}, dict.fromkeys(clients, "not connected")
        for task, reply in self.link.exchange(filter(None, map(self.address, tasks)), self.timeout):
            [client] = task.clients
            try:
                if reply.error is not None:
                    raise BadUpdate(reply.error)
                take(client, reply.tensors)
                answers[client] = reply
            except BadUpdate as error:
                reasons[client] = str(error)
        for client in sorted(reasons.keys() - answers.keys()):
            log.warning("%s is left out of the scores: %s", self.name(client), reasons[client])
        return answers

    def _total(self, counts: dict[int, Reply], name: str) -> Tensor:
        return sum((each.tensors[name] for each in counts.values()), torch.tensor(0))
