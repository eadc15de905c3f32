"""Real sites, as the server sees them: each is one client, with a message of its own."""

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.deployment.protection import (
    check_sums_can_open,
    describe_protection,
    log_protection,
)
from fedquad_flwr.deployment.registry import Registry
from fedquad_flwr.deployment.secure_sum import SecureSum
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.rehearsal import Rehearsal
from fedquad_flwr.federation.sampling import MOST_THREADS, threads_per_client
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.privacy.cover import Cover, announce, cover_cap
from fedquad_flwr.privacy.pins import LACKS_ITS_KEY
from fedquad_flwr.queries.catalogue import COVER, TRAINING
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.masking import summed_part
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.vectors import Layout
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)


class RemoteClients(Population):
    def __init__(self, cfg: Config, registry: Registry, spec: ModelSpec) -> None:
        self.registry, self.link, self.timeout = registry, registry.link, registry.timeout
        data = replace(cfg.data, name="custom", path=None, size=spec.size, channels=spec.channels)
        clients = cfg.clients or len(registry.sites)
        self.cfg, self.spec = replace(cfg, data=data, eval=registry.cfg.eval, clients=clients), spec
        self._count_images()
        self._rehearsal, self._open_shapes = Rehearsal(cfg, spec), defaultdict[str, Layout](dict)
        check_sums_can_open(self.cfg, registry)

    def greet(self) -> None:
        """Also add up the sites' capped counts of each class, once for the whole run."""
        for site in self.registry.sites:
            log.info(
                "site %r: %s training and %s test images, %s in %s",
                site.name, f"{site.train_images:,}", f"{site.test_images:,}", site.device,
                site.precision,
            )  # fmt: skip
        log_protection(self.cfg, self.registry)
        if self.cfg.privacy.epsilon is not None:  # whose noise takes the place of cover
            return
        if self.registry.cover is None:
            self.registry.cover = self._ask_for_cover()
        announce(self.registry.cover["rare_classes"], cover_cap(self.cfg))

    def gather(self, exchange: Exchange) -> Tensors:
        """Only an aggregator that needs single updates goes without masks."""
        summed = summed_part(exchange.query).asked_for(exchange.task, at_site=True)
        if not summed or not exchange.images or exchange.separately:
            return exchange.carry(exchange)
        shapes = self._open_shapes[exchange.query.kind]
        shapes |= exchange.shapes
        if exchange.query is TRAINING:
            reported = self._rehearsal.shapes(exchange.task)
            shapes |= {f"update/{name}": tuple(shape) for name, shape in reported.items()}
            exchange.task.details["reports"] = self._rehearsal.always(exchange.task)
        thresholded = any(field.thresholded for field in summed)
        if thresholded and self.registry.cover and self.registry.cover["transcript"]:
            exchange.task.details["cover"] = self.registry.cover["transcript"]
        secure = SecureSum(exchange, self.registry.group, shapes)
        try:
            return secure.run()
        finally:
            rekeyed = [client for client, why in exchange.missing.items() if why == LACKS_ITS_KEY]
            for client in (*secure.resized, *rekeyed):  # they are greeted again, as they are now
                self.registry.sites[client].node = None

    def _ask_for_cover(self) -> dict[str, Any]:
        """Sites that have rare classes get the transcript, by which they check the totals."""
        exchange = Exchange(COVER, self, self.labelled_images(self.with_images()))
        secure = SecureSum(exchange, self.registry.group, {}, keep=True)
        secure.run()
        counts = (exchange.sums[name].numpy() for name in ("capped", "rare"))
        cover = Cover(next(counts), next(counts), cover_cap(self.cfg))
        return {
            "rare_classes": cover.describe(self.spec.classes),
            "transcript": secure.transcript.model_dump_json() if cover.is_needed else None,
        }

    def refresh(self) -> None:
        self.registry.admit()
        self._count_images()

    def _count_images(self) -> None:
        self.sizes = np.array([site.train_images for site in self.registry.sites])
        self.unlabelled = np.array([site.unlabelled_images for site in self.registry.sites])

    def address(self, task: Task) -> Task | None:
        site = self.registry.sites[task.clients[0]]
        if site.node is None:
            return None
        threads = min(site.cores, MOST_THREADS)
        if sum(other.machine == site.machine for other in self.registry.sites) > 1:
            # Sites on one machine share its cores, as they would in a simulation.
            threads = threads_per_client(self.cfg, self.sizes, site.cores)
        runtime = replace(
            task.cfg.runtime,
            threads=task.cfg.runtime.threads or threads,
            device=site.device,
            precision=site.precision,
        )
        details = task.details | {"run": self.registry.run} | self.registry.role(site.name)
        return replace(
            task, cfg=replace(task.cfg, runtime=runtime), details=details, node=site.node
        )

    def check_update(self, task: Task, update: Tensors) -> None:
        self._rehearsal.check(task, update)

    def describe(self) -> dict[str, Any]:
        sites = self.registry.sites
        return {
            "mode": "deployment",
            "unlabelled_images": int(self.unlabelled.sum()),
            "test_images": sum(site.test_images for site in sites),
            "device": ", ".join(sorted({site.device for site in sites})),
            "precision": ", ".join(sorted({site.precision for site in sites})),
            "min_class_count": min(site.min_class_count for site in sites),
            "site_names": [site.name for site in sites],
            "left_out": self.registry.left_out,
            "rare_classes": (self.registry.cover or {}).get("rare_classes"),
            "secure_aggregation": describe_protection(self.cfg, self.registry),
        }

    def record(self) -> dict[str, Any]:
        return self.registry.record()

    def key(self, client: int) -> str:
        return self.registry.sites[client].name
