"""Virtual clients, as the server sees them: the parts of a split, dealt out to workers."""

import copy
import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedquad_flwr.client.memory import clients_that_fit
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.splits.calibration_images import rehearses
from fedquad_flwr.data.splits.partition import Split
from fedquad_flwr.data.splits.partition_file import owners_digest
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sampling import MOST_THREADS, balanced_groups, threads_per_client
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.hardware import cores
from fedquad_flwr.models.network import Network
from fedquad_flwr.privacy.cover import Cover, announce
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.greeting import GREETING
from fedquad_flwr.queries.messages import Link, Task
from fedquad_flwr.queries.recipients import Nodes

log = logging.getLogger(__name__)


class VirtualClients(Population):
    def __init__(
        self, cfg: Config, split: Split, link: Link, network: Network, record: dict[str, Any] | None
    ) -> None:
        self.cfg, self.split, self.link, self.spec = copy.deepcopy(cfg), split, link, network.spec
        self.dataset, self.timeout = split.dataset, cfg.faults.round_timeout
        self.unlabelled = np.fromiter(map(len, split.unlabelled), np.int64)
        self.sizes = split.sizes + self.unlabelled
        owners, self.are_sites = owners_digest(split.owners), split.by_site
        self._record: dict[str, Any] = {"data": self.dataset.folder.name, "split": owners}
        # A run that began without the cover rule goes on without it.
        self.like_sites = rehearses(cfg, split.by_site) and (record is None or "cover" in record)
        self._cover = _cover_of(split, cfg.privacy.min_class_count) if self.like_sites else None
        if self._cover:
            self._record["cover"] = self._cover.cap
        if record not in (None, self._record):
            raise FedQuadError("the images or their split have changed since this run began")
        self.cfg.clients, self._messages = len(self.sizes), 1
        self.cfg.eval.calibration_share = split.calibration_share
        self._at_once = clients_that_fit(cfg, network, int(self.sizes.max()), refuse=record is None)
        # Where fewer clients fit in memory than there are cores, each gets more threads.
        self._short_of_memory = network.mean.is_cpu and self._at_once < cores()
        spare = min(cores() // self._at_once, MOST_THREADS) if self._short_of_memory else 1
        threads = max(threads_per_client(cfg, self.sizes, cores()), spare)
        self.cfg.runtime.threads = cfg.runtime.threads or threads

    def greet(self) -> None:
        """Have the workers find the data, and settle the device and the precision."""
        count, runtime = self.link.workers(), self.cfg.runtime
        if self.split.hidden is not None:
            use = "train without it" if self.cfg.data.unlabelled else "are left out"
            log.info(
                "%s images keep their label. The other %s %s", f"{len(self.split.train):,}",
                f"{self.split.hidden.sum():,}", use,
            )  # fmt: skip
        if self._cover:
            announce(self._cover.describe(self.spec.classes), self._cover.cap)
        nodes = Nodes(
            self.cfg, None, self.link, self.cfg.faults.connect_timeout, [("", None)] * count
        )
        query, details = replace(GREETING, failure=None), {"folder": str(self.dataset.folder)}
        greeting = Exchange(query, nodes, nodes.everyone, {}, details).run()
        if greeting.missing:
            raise FedQuadError(next(iter(greeting.missing.values())))
        workers = greeting.each.values()
        if any(each["code"] != fingerprint() for each in workers):
            raise FedQuadError("a worker runs other FedQuad code than the server does")
        runtime.device = min(each["device"] for each in workers)
        runtime.precision = max(each["precision"] for each in workers)
        # Clients with many threads need more cores than their worker's own.
        room = sum(each["cores"] for each in workers) // (runtime.threads or 1)
        self._messages = max(len(self.link.nodes()), min(count, room))
        if runtime.device == "cuda":  # only the clients of one message share a GPU
            self._messages = count

    def groups(self, clients: list[int], most: int) -> list[list[int]]:
        count = max(self._messages, math.ceil(len(clients) / most))
        if self._short_of_memory:
            count = min(count, self._at_once)
        return balanced_groups(clients, self.sizes, count)

    def address(self, task: Task) -> Task:
        task.details["folder"] = str(self.dataset.folder)
        if self._short_of_memory:
            task.details["executors"] = self._at_once // min(self._at_once, self._messages)
        if self._cover:
            absent = int(np.count_nonzero(self.split.sizes)) - task.details["summed"]
            task.tensors["hidden"] = torch.tensor(self._cover.hidden(absent))
        for client in task.clients:
            task.tensors[f"index/{client}"] = torch.tensor(self.split.clients[client])
            if self.unlabelled[client]:
                task.tensors[f"unlabelled/{client}"] = torch.tensor(self.split.unlabelled[client])
        return task

    def describe(self) -> dict[str, Any]:
        return {
            "mode": "simulation",
            "unlabelled_images": int(self.unlabelled.sum()),
            "test_images": len(self.dataset.test),
            "device": self.cfg.runtime.device,
            "precision": self.cfg.runtime.precision,
            "min_class_count": self.cfg.privacy.min_class_count,
        } | ({"rare_classes": self._cover.describe(self.spec.classes)} if self._cover else {})

    def record(self) -> dict[str, Any]:
        return self._record

    def key(self, client: int) -> str:
        return self.dataset.sites[client] if self.split.by_site else str(client)


def _cover_of(split: Split, cap: int) -> Cover:
    labels, classes = split.dataset.train.labels, len(split.dataset.classes)
    sites = [
        Cover.of_site(labels[rows], classes, cap, Threshold(cap, cap)) for rows in split.clients
    ]
    return Cover(np.sum([s.capped for s in sites], 0), np.sum([s.rare for s in sites], 0), cap)
