"""A worker's threads. Each trains one client at a time, on a replica of its own."""

import copy
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from fedquad_flwr.evaluation.threads import use_threads
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.training.device import keep_freed_memory


@cache
def lanes(count: int, threads: int) -> ThreadPoolExecutor:
    """PyTorch releases the interpreter's lock in its kernels, so the lanes run side by side."""
    keep_freed_memory()
    return ThreadPoolExecutor(count, "lane", initializer=use_threads, initargs=(threads,))


class Replicas:
    """The resident models of one run: as many as are ever in use at once."""

    def __init__(self, spec: ModelSpec, seed: int, device: str, bf16: bool) -> None:
        self._network = initial_network(spec, seed)  # a frozen backbone comes from here
        self._device, self._bf16 = device, bf16
        self._idle: list[Replica] = []
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[Replica]:
        with self._lock:
            if not self._idle:
                self._idle.append(Replica(copy.deepcopy(self._network), self._device, self._bf16))
            replica = self._idle.pop()
        yield replica
        self._idle.append(replica)
