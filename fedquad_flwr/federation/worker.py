"""The client's side of a round: train the clients that a task names, and reply with their sum."""

import logging
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import astuple
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from fedquad_flwr.client.device import choose_device, choose_precision
from fedquad_flwr.client.executors import Executor, Replicas, threads
from fedquad_flwr.client.loop import train
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.client.streams import Streams
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.data.cache import open_dataset
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import geometry, subsample
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.pace import Pace
from fedquad_flwr.federation.statistics import release, survey
from fedquad_flwr.federation.sums import BadUpdate
from fedquad_flwr.federation.tally import Outcome, Tally
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.tensors import Tensors, moved, nest, under

log = logging.getLogger(__name__)

GEOMETRY_IMAGES = 1000


class Order(NamedTuple):
    """A task, with what its clients have in common on their device."""

    task: Task
    dataset: Dataset
    store: ImageStore
    weights: Tensors
    shared: Tensors
    states: Tensors  # named CLIENT/NAME, on the CPU


Job = Generator[None, None, Outcome]
Work = Callable[[Order, int, Executor], Job]


class Worker:
    """Serves virtual clients from the data cache. Several tasks may be in it at once."""

    def __init__(self, cores: int, open_data: Callable[[str], Dataset] = open_dataset) -> None:
        self.cores = cores
        self._lock = threading.Lock()
        self._open = lru_cache(2)(open_data)
        self._replicas = lru_cache(8)(Replicas)
        self._streams = lru_cache(8)(Streams)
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
        code = fingerprint()
        return Reply({"device": device, "precision": precision, "cores": self.cores, "code": code})

    def on_train(self, task: Task) -> Reply:
        return self._serve(task, self._train)

    def on_survey(self, task: Task) -> Reply:
        return self._serve(task, self._survey)

    def _serve(self, task: Task, work: Work) -> Reply:
        if task.cfg.runtime.device == "cuda":  # one task at a time, and always on one thread
            return threads(1, 1).submit(self._attend_all, task, work).result()
        return self._attend_all(task, work)

    def _order(self, task: Task) -> Order:
        device, dataset = task.cfg.runtime.device, self.dataset(task)
        weights, shared = (
            moved(under(part, task.tensors), device) for part in ("weights", "shared")
        )
        store = self._store(dataset, device)
        return Order(task, dataset, store, weights, shared, under("state", task.tensors))

    def _attend_all(self, task: Task, work: Work) -> Reply:
        runtime, order, tally = task.cfg.runtime, self._order(task), Tally(task, self.explain)
        started, seconds = time.perf_counter(), []
        sizes = {each: len(self.images_of(task, order.dataset, each)) for each in task.clients}
        pace = Pace(task, sizes)

        def attend(client: int, lane: Executor) -> Iterator[None]:
            began = time.perf_counter()
            try:
                outcome = yield from pace.watch(client, work(order, client, lane))
            except Exception as error:
                tally.refuse(client, error)
            else:
                seconds.append(time.perf_counter() - began)
                tally.add(client, outcome)

        if runtime.device == "cuda":
            self._streams(self.replicas(task)).serve(attend, sizes, task.cfg)
            reply, seconds = tally.reply(), [time.perf_counter() - started]  # they ran all at once
        else:
            each = runtime.threads or 1
            # The server allows fewer lanes than there are cores where more wouldn't fit in memory.
            lanes = min(max(1, self.cores // each), task.details.get("lanes", self.cores))
            pool = threads(lanes, each)
            self.replicas(task).on_threads(attend, task.clients, pool)
            reply = tally.reply()
        reply.details["seconds"] = sum(seconds)
        return reply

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
        seed = task.cfg.seed if task.cfg.model.frozen else 0  # all other weights are sent
        with self._lock:
            return self._replicas(task.spec, seed, runtime.device, runtime.precision == "bf16")

    def _store(self, dataset: Dataset, device: str) -> ImageStore:
        key = (dataset.folder, dataset.classes, device)
        with self._lock:
            if key not in self._stores:
                self._stores = {key: ImageStore(dataset.train, device)}
            return self._stores[key]

    def _survey(self, order: Order, client: int, lane: Executor) -> Job:
        task, store = order.task, order.store
        index = self.images_of(task, order.dataset, client)
        batches, labels = store.batches(index, task.cfg.local.batch_size), store.labels[index]
        if order.weights:
            lane.replica.load(order.weights)
        given = (lane.replica.network, task.cfg, batches, torch.from_numpy(labels))
        sums = survey(task.details["subject"], *given, self.min_class_count(task))
        yield
        return Outcome(sums, {}, len(index))

    def _train(self, order: Order, client: int, lane: Executor) -> Job:
        task, dataset, store, weights, shared, states = order
        index, stream = self.images_of(task, dataset, client), self.stream_of(task, dataset, client)
        state = {name: store.upload(each) for name, each in under(client, states).items()}
        visit = ClientVisit(
            task.cfg, lane.replica, store, index, stream, task.round,
            dict(weights), dict(shared), state,
            recorder=lane.recorder, span=task.details.get("span", 1),
        )  # fmt: skip
        yield from train(visit)
        if task.details["geometry"]:
            visit.report("geometry", _geometry(lane.replica, dataset))
        update = nest("reported", visit.reported) | nest("weights", visit.weights())
        if visit.by_class:
            least = self.min_class_count(task)
            update |= release(visit.by_class, visit.labels, visit.classes, least)
        # What a visit holds is overwritten by the lane's next.
        state = {k: t.clone() for k, t in visit.state.items()} if lane.recorder else visit.state
        return Outcome(update, state, len(index))


def site_stream(dataset: Dataset, index: np.ndarray) -> int:
    """A site's streams follow its images, which are the same in simulation and deployment.
    Its place among the sites need not be."""
    return zlib.crc32(dataset.train.pixels[index[0]].tobytes())


def _geometry(replica: Replica, dataset: Dataset) -> torch.Tensor:
    index = subsample(len(dataset.test), GEOMETRY_IMAGES)
    embeddings = embed(replica.network, dataset.test.pixels, index)
    found = geometry(embeddings, torch.tensor(dataset.test.labels[index], device=replica.device))
    return torch.tensor([value or 0.0 for value in astuple(found)])  # 0: fully collapsed
