"""The client's side of a round: train the clients that a task names, and reply with their sum."""

import logging
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import astuple
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from fedquad_flwr.data.cache import open_dataset
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import geometry, subsample
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.statistics import release, survey
from fedquad_flwr.federation.sums import BadUpdate, WeightedSum, check_finite
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.tensors import Tensors, nest, under
from fedquad_flwr.training.device import choose_device, choose_precision
from fedquad_flwr.training.lanes import Replicas, lanes
from fedquad_flwr.training.loop import train
from fedquad_flwr.training.store import ImageStore
from fedquad_flwr.training.visit import ClientVisit

log = logging.getLogger(__name__)

TRAINING_CODE = ("models", "objectives", "methods", "training", "federation")
GEOMETRY_IMAGES = 1000

Outcome = tuple[Tensors, Tensors, int]  # a client's update and new state, on the CPU; its images


class Worker:
    """Serves virtual clients from the data cache. Several tasks may be in it at once."""

    def __init__(self, cores: int, open_data: Callable[[str], Dataset] = open_dataset) -> None:
        self.cores = cores
        self._lock = threading.Lock()
        self._open = lru_cache(2)(open_data)
        self._replicas = lru_cache(8)(Replicas)
        self._stores: dict[tuple[Any, ...], ImageStore] = {}

    def handle(self, task: Task) -> Reply:
        try:
            return getattr(self, f"on_{task.kind}")(task)
        except Exception as error:
            return Reply(error=self.explain(error))

    def on_hello(self, task: Task) -> Reply:
        self.dataset(task)
        device = choose_device(task.cfg.runtime.device)
        precision = choose_precision(task.cfg.runtime.precision, device)
        code = fingerprint(*TRAINING_CODE)
        return Reply({"device": device, "precision": precision, "cores": self.cores, "code": code})

    def on_train(self, task: Task) -> Reply:
        return self._serve(task, self._train)

    def on_survey(self, task: Task) -> Reply:
        return self._serve(task, self._survey)

    def _serve(self, task: Task, work: Callable[[Task, Dataset, int], Outcome]) -> Reply:
        """A group replies with its fixed-point sum, and a lone client with its plain update."""
        runtime, dataset = task.cfg.runtime, self.dataset(task)
        total, tensors, adding = WeightedSum(task.details["planned"]), {}, threading.Lock()
        seconds: list[float] = []

        def serve(client: int) -> int | str:
            try:
                started = time.perf_counter()
                update, state, images = work(task, dataset, client)
                seconds.append(time.perf_counter() - started)
                if len(task.clients) == 1:
                    check_finite(update)
                with adding:
                    if len(task.clients) == 1:
                        tensors.update(nest("update", update))
                    else:
                        total.add(update, images)
                    tensors.update(nest(f"state/{client}", state))
                return images
            except Exception as error:
                return self.explain(error)

        threads = runtime.threads or 1
        count = 1 if runtime.device == "cuda" else max(1, self.cores // threads)
        outcomes = list(lanes(count, threads).map(serve, task.clients))
        details = {"outcomes": outcomes, "seconds": sum(seconds)}
        return Reply(details, tensors | nest("update", total.partial()))

    def dataset(self, task: Task) -> Dataset:
        try:
            return self._open(task.details["folder"])
        except FedQuadError as error:
            raise FedQuadError(
                f"a worker cannot see the data at {task.details['folder']}: on a cluster, set "
                "data.cache to a folder that every node shares"
            ) from error

    def images_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        return task.tensors[f"index/{client}"].numpy()

    def stream_of(self, task: Task, dataset: Dataset, client: int) -> int:
        """The number that picks a client's random streams."""
        if dataset.sites:
            return site_stream(dataset, self.images_of(task, dataset, client))
        return client

    def min_class_count(self, task: Task) -> int:
        return task.cfg.privacy.min_class_count

    def explain(self, error: Exception) -> str:
        """The error as the server gets it."""
        if isinstance(error, FedQuadError | BadUpdate):
            return str(error)
        log.error("A client failed", exc_info=error)
        return f"{type(error).__name__}: {error}"

    def replicas(self, task: Task) -> Replicas:
        runtime = task.cfg.runtime
        with self._lock:
            bf16 = runtime.precision == "bf16"
            return self._replicas(task.spec, task.cfg.seed, runtime.device, bf16)

    def _store(self, dataset: Dataset, device: str) -> ImageStore:
        key = (dataset.folder, dataset.classes, device)
        with self._lock:
            if key not in self._stores:
                self._stores = {key: ImageStore(dataset.train, device)}
            return self._stores[key]

    def _survey(self, task: Task, dataset: Dataset, client: int) -> Outcome:
        index = self.images_of(task, dataset, client)
        store = self._store(dataset, task.cfg.runtime.device)
        batches, labels = store.batches(index, task.cfg.local.batch_size), store.labels[index]
        with self.replicas(task).borrow() as replica:
            if weights := under("weights", task.tensors):
                replica.load(weights)
            given = (replica.network, task.cfg, batches, torch.from_numpy(labels))
            return (
                survey(task.details["subject"], *given, self.min_class_count(task)),
                {},
                len(index),
            )

    def _train(self, task: Task, dataset: Dataset, client: int) -> Outcome:
        device, index = task.cfg.runtime.device, self.images_of(task, dataset, client)
        store, stream = self._store(dataset, device), self.stream_of(task, dataset, client)
        parts = ("weights", "shared", f"state/{client}")
        given = (_moved(under(part, task.tensors), device) for part in parts)
        with self.replicas(task).borrow() as replica:
            visit = ClientVisit(task.cfg, replica, store, index, stream, task.round, *given)
            train(visit)
            if task.details["geometry"]:
                visit.report("geometry", _geometry(replica, dataset))
            update = nest("reported", visit.reported) | nest("weights", replica.weights())
        update |= release(visit.by_class, visit.labels, visit.classes, self.min_class_count(task))
        return _moved(update, "cpu"), _moved(visit.state, "cpu"), len(index)


def site_stream(dataset: Dataset, index: np.ndarray) -> int:
    """A site's streams follow its images, which are the same in simulation and deployment.
    Its place among the sites need not be."""
    return zlib.crc32(dataset.train.pixels[index[0]].tobytes())


def _geometry(replica: Replica, dataset: Dataset) -> torch.Tensor:
    index = subsample(len(dataset.test), GEOMETRY_IMAGES)
    embeddings = embed(replica.network, dataset.test.pixels, index)
    found = geometry(embeddings, torch.tensor(dataset.test.labels[index], device=replica.device))
    return torch.tensor([value or 0.0 for value in astuple(found)])  # 0: fully collapsed


def _moved(tensors: Tensors, device: str) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
