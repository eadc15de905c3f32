"""A process that serves virtual clients."""

import logging
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fedquad_flwr.client.worker import Worker
from fedquad_flwr.data.cache import open_dataset
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.queries.respond import Release, respond
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)


class SimulatedWorker:
    """A `Host` whose images are in the data cache. A task brings its clients' rows and state."""

    at_site = False

    def __init__(self, cores: int, open_data: Callable[[str], Dataset] = open_dataset) -> None:
        self._worker, self._open = Worker(cores, self), lru_cache(2)(open_data)

    def handle(self, task: Task) -> Reply:
        return respond(task, self, self._greet if task.kind == "hello" else self._worker.serve)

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

    def unlabelled_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        rows = task.tensors.get(f"unlabelled/{client}")
        return np.empty(0, np.int64) if rows is None else rows.numpy()

    def load_state(self, task: Task, sent: Tensors) -> Tensors:
        return sent

    def store_state(self, task: Task, state: Tensors) -> Tensors:
        return state

    def protect(self, task: Task, answer: Callable[[Threshold], Reply]) -> Reply:
        """A rehearsal of real sites brings the cover that its clients give each other."""
        least, hidden = task.cfg.privacy.min_class_count, task.tensors.get("hidden")
        return answer(
            Threshold(least) if hidden is None else Threshold(least, least, hidden.numpy())
        )

    def explain(self, error: Exception) -> str:
        if isinstance(error, FedQuadError | BadReply):
            return str(error)
        log.error("A client failed", exc_info=error)
        return f"{type(error).__name__}: {error}"

    def _greet(self, task: Task, _release: Release) -> Reply:
        self.dataset(task)
        return Reply(self._worker.hardware(task))
