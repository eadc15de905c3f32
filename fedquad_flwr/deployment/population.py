"""Real sites, as the server sees them: each is one client, with a message of its own."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.deployment.registry import Registry
from fedquad_flwr.deployment.rehearsal import Rehearsal
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sampling import MOST_THREADS, threads_per_client
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)


class RemoteClients(Population):
    def __init__(self, cfg: Config, registry: Registry, spec: ModelSpec) -> None:
        self.registry, self.link, self.timeout = registry, registry.link, registry.timeout
        data = replace(cfg.data, name="custom", path=None, size=spec.size, channels=spec.channels)
        clients = cfg.clients or len(registry.sites)
        self.cfg, self.spec = replace(cfg, data=data, eval=registry.cfg.eval, clients=clients), spec
        self.sizes = np.array([site.train_images for site in registry.sites])
        self._rehearsal = Rehearsal(cfg, spec)

    def greet(self) -> None:
        for site in self.registry.sites:
            log.info(
                "site %r: %s training and %s test images, %s in %s",
                site.name, f"{site.train_images:,}", f"{site.test_images:,}", site.device,
                site.precision,
            )  # fmt: skip

    def refresh(self) -> None:
        self.registry.admit()
        self.sizes = np.array([site.train_images for site in self.registry.sites])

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
        details = task.details | {"run": self.registry.run}
        return replace(
            task, cfg=replace(task.cfg, runtime=runtime), details=details, node=site.node
        )

    def check_update(self, task: Task, update: Tensors) -> None:
        self._rehearsal.check(task, update)

    def describe(self) -> dict[str, Any]:
        sites = self.registry.sites
        return {
            "mode": "deployment",
            "test_images": sum(site.test_images for site in sites),
            "device": ", ".join(sorted({site.device for site in sites})),
            "precision": ", ".join(sorted({site.precision for site in sites})),
            "min_class_count": min(site.min_class_count for site in sites),
            "site_names": [site.name for site in sites],
            "left_out": self.registry.left_out,
        }

    def record(self) -> dict[str, Any]:
        return self.registry.record()

    def key(self, client: int) -> str:
        return self.registry.sites[client].name
