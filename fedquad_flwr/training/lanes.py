"""Where a worker's clients train side by side: each in a lane, on a replica of its own."""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from fedquad_flwr.evaluation.threads import use_threads
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.training.device import keep_freed_memory
from fedquad_flwr.training.recorder import Recorder


class Lane(NamedTuple):
    replica: Replica
    recorder: Recorder | None = None


Attend = Callable[[int, Lane], Iterator[None]]  # serves a client, with a pause after each step


@cache
def threads(count: int, each: int) -> ThreadPoolExecutor:
    """PyTorch releases the interpreter's lock in its kernels, so these run side by side."""
    keep_freed_memory()
    return ThreadPoolExecutor(count, "lane", initializer=use_threads, initargs=(each,))


class Replicas:
    """The resident models of one run: as many as are ever in use at once."""

    def __init__(self, spec: ModelSpec, seed: int, device: str, bf16: bool) -> None:
        self._network = initial_network(spec, seed)  # a frozen backbone comes from here
        self.spec, self._device, self._bf16 = spec, device, bf16
        self._idle: list[Replica] = []
        self._lock = threading.Lock()

    def make(self) -> Replica:
        return Replica(copy.deepcopy(self._network), self._device, self._bf16)

    @contextmanager
    def borrow(self) -> Iterator[Replica]:
        with self._lock:
            replica = self._idle.pop() if self._idle else self.make()
        yield replica
        self._idle.append(replica)

    def on_threads(self, attend: Attend, clients: list[int], pool: ThreadPoolExecutor) -> None:
        def serve(client: int) -> None:
            with self.borrow() as replica:
                for _ in attend(client, Lane(replica)):
                    pass

        list(pool.map(serve, clients))
