"""Serves the clients that a task names side by side, with their images and models resident."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from fedquad_flwr.client.alone import alone
from fedquad_flwr.client.answers import Order, centres, local_layers, rows_of, statistics, training
from fedquad_flwr.client.device import choose_device, choose_precision
from fedquad_flwr.client.executors import Executor, Replicas, threads
from fedquad_flwr.client.final_steps import describe, personal
from fedquad_flwr.client.host import Host
from fedquad_flwr.client.partial_sum import PartialSum
from fedquad_flwr.client.private.serve import clipped_sum
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.client.progress import Progress
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.client.streams import Streams
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.models.backbones import require_weights
from fedquad_flwr.models.inherited import bytes_in
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.messages import Reply, Task
from fedquad_flwr.queries.private import PRIVATE
from fedquad_flwr.queries.respond import Release
from fedquad_flwr.tensors import moved, under

WORK = {
    "train": training,
    "whiten": statistics,
    "read_out": statistics,
    "centres": centres,
    "local_layers": local_layers,
    "alone": alone,
    "describe": describe,
    "personal": personal,
}


class Worker:
    """Several tasks may be in it at once."""

    def __init__(self, cores: int, host: Host) -> None:
        self.cores, self.host = cores, host
        self._lock = threading.Lock()
        self._replicas = lru_cache(8)(Replicas)
        self._streams = lru_cache(8)(Streams)
        self._stores: dict[tuple[Any, ...], ImageStore] = {}

    def hardware(self, task: Task) -> dict[str, Any]:
        """Its part of the greeting."""
        device = choose_device(task.cfg.runtime.device)
        precision = choose_precision(task.cfg.runtime.precision, device)
        return {
            "device": device,
            "precision": precision,
            "cores": self.cores,
            "code": fingerprint(),
        }

    def serve(self, task: Task, release: Release) -> Reply:
        """For a task whose kind is in `WORK`: the sum of its clients' released answers."""
        if task.kind == PRIVATE.kind:
            order = self._order(task, release.threshold)
            return clipped_sum(Units(order, self.replicas(task), self._threads(task)))
        if task.cfg.runtime.device == "cuda":  # one task at a time, and always on one thread
            return threads(1, 1).submit(self._attend_all, task, release).result()
        return self._attend_all(task, release)

    def replicas(self, task: Task) -> Replicas:
        runtime, spec = task.cfg.runtime, task.spec
        assert spec
        seed = task.cfg.seed if spec.needs_seed else 0  # so that runs share them
        cache = self.host.dataset(task).folder.parent if spec.has_frozen_part else None
        bf16, inherited = runtime.precision == "bf16", bytes_in(task.tensors)
        method = json.dumps(task.cfg.method if spec.term_modules else {})
        with self._lock:
            require_weights(spec.backbone, spec.weights, task.cfg.model.weights)
            return self._replicas(spec, seed, runtime.device, bf16, inherited, cache, method)

    def _attend_all(self, task: Task, release: Release) -> Reply:
        runtime, work, order = (
            task.cfg.runtime,
            WORK[task.kind],
            self._order(task, release.threshold),
        )
        total, started, seconds = PartialSum(task, self.host.explain), time.perf_counter(), [0.0]
        sizes = {c: sum(map(len, rows_of(order, c))) for c in task.clients}
        progress = Progress(task, sizes)

        def attend(client: int, executor: Executor) -> Iterator[None]:
            began = time.perf_counter()
            try:
                answer = release((yield from progress.watch(client, work(order, client, executor))))
            except Exception as error:
                total.refuse(client, error)
            else:
                seconds.append(time.perf_counter() - began)
                total.add(client, answer)

        if runtime.device == "cuda":
            self._streams(self.replicas(task)).serve(attend, sizes, task.cfg)
            reply, seconds = total.reply(), [time.perf_counter() - started]  # they ran all at once
        else:
            self.replicas(task).on_threads(attend, task.clients, self._threads(task))
            reply = total.reply()
        reply.details["seconds"] = sum(seconds)
        return reply

    def _threads(self, task: Task) -> ThreadPoolExecutor:
        if task.cfg.runtime.device == "cuda":
            return threads(1, 1)
        each = task.cfg.runtime.threads or 1
        # The server allows fewer executors than cores where more wouldn't fit in memory.
        executors = min(max(1, self.cores // each), task.details.get("executors", self.cores))
        return threads(executors, each)

    def _order(self, task: Task, threshold: Threshold) -> Order:
        device, dataset = task.cfg.runtime.device, self.host.dataset(task)
        weights, shared = (
            moved(under(part, task.tensors), device) for part in ("weights", "shared")
        )
        store, states = self._store(dataset, device), under("state", task.tensors)
        return Order(task, self.host, dataset, store, weights, shared, states, threshold)

    def _store(self, dataset: Dataset, device: str) -> ImageStore:
        key = (dataset.folder, dataset.classes, device)
        with self._lock:
            if key not in self._stores:
                self._stores = {key: ImageStore(dataset.train, device, dataset.unlabelled)}
            return self._stores[key]
