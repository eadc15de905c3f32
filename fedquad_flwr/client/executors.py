"""A worker's clients train side by side, each on a replica of the model that stays in memory."""

import copy
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fedquad_flwr.allocator import keep_freed_memory
from fedquad_flwr.client.recorder import Recorder
from fedquad_flwr.evaluation.feature_cache import FeatureCache
from fedquad_flwr.evaluation.threads import use_threads
from fedquad_flwr.methods.build import with_modules
from fedquad_flwr.models.inherited import inherit
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec


class Executor(NamedTuple):
    """What one client at a time trains on. It runs on a thread, or on a GPU's stream."""

    replica: Replica
    recorder: Recorder | None = None  # on a GPU, where steps are recorded


# Does the work of the client with this number, and yields after each step.
RunClient = Callable[[int, Executor], Iterator[None]]


@cache
def threads(count: int, each: int) -> ThreadPoolExecutor:
    """`count` threads, which use `each` cores. PyTorch's kernels release the interpreter's lock."""
    keep_freed_memory()
    return ThreadPoolExecutor(count, "executor", initializer=use_threads, initargs=(each,))


class Replicas:
    """The resident models of one run: as many as are ever in use at once.

    `cache` is the folder of the data cache, where a frozen backbone's features are kept. `method`
    is the method as JSON, if its terms have modules.
    """

    def __init__(
        self,
        spec: ModelSpec,
        seed: int,
        device: str,
        bf16: bool,
        inherited: bytes = b"",
        cache: Path | None = None,
        method: str = "{}",
    ) -> None:
        # Frozen layers come from here, and so does the start of local ones.
        network = with_modules(initial_network(spec, seed), json.loads(method), seed)
        self._network = inherit(network, inherited)
        self._network.cache = FeatureCache(cache) if cache else None
        self.spec, self._device, self._bf16 = spec, device, bf16
        self._idle: list[Replica] = []
        self._lock = threading.Lock()

    def make(self) -> Replica:
        """On the CPU, all replicas read the same frozen weights."""
        frozen = (each for part in self._network.frozen_modules() for each in part.parameters())
        shared = {id(each): nn.Parameter(each.data, False) for each in frozen}
        return Replica(copy.deepcopy(self._network, shared), self._device, self._bf16)

    @contextmanager
    def borrow(self) -> Iterator[Replica]:
        with self._lock:
            replica = self._idle.pop() if self._idle else self.make()
        yield replica
        self._idle.append(replica)

    def on_threads(self, run: RunClient, clients: list[int], pool: ThreadPoolExecutor) -> None:
        def serve(client: int) -> None:
            with self.borrow() as replica:
                for _ in run(client, Executor(replica)):
                    pass

        list(pool.map(serve, clients))
