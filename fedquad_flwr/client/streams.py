"""Executors on a GPU. One client's kernels are too small to fill it, so each executor has a CUDA
stream, and one thread feeds them in turn, a step at a time."""

from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import chain

import torch

from fedquad_flwr.client.executors import Executor, Replicas, RunClient
from fedquad_flwr.client.plan import passes_per_step
from fedquad_flwr.client.recorder import Recorder
from fedquad_flwr.config.schema import Config
from fedquad_flwr.models.spec import ModelSpec

MOST_STREAMS = 16
PIXELS = 2**21  # in all streams' steps together, which bounds their activations' memory
SPARE_BYTES = 1 << 30  # that PyTorch's allocator may gain before its unused memory is returned
RESNET_COST = 8  # an estimate of its activations, in multiples of the paper's network's


class Streams:
    """The executors of one kind of model. They are made when first needed, and then stay."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._reserved = 0
        self._executors: dict[int, Executor] = {}
        self._sizes_met: list[set[int]] = [set() for _ in range(MOST_STREAMS)]

    def serve(self, run: RunClient, sizes: dict[int, int], cfg: Config) -> None:
        """Start all the work of these clients, given with their sizes. It may end later."""
        count = streams_that_fit(cfg, self._replicas.spec, max(sizes.values()))
        queues = deal(sizes, self._sizes_met[:count], cfg.local.batch_size)
        # A step that fills the GPU alone gains nothing from a recording, which costs memory.
        busy = deque(
            (_stream(number)[0], self._work(number, run, queue, recorded=count > 1))
            for number, queue in enumerate(queues)
            if queue
        )
        torch.cuda.synchronize()  # what the clients read may come from another stream
        if torch.cuda.memory_reserved() > self._reserved + SPARE_BYTES:
            torch.cuda.empty_cache()  # first steps leave memory that their recordings don't use
            self._reserved = torch.cuda.memory_reserved()
        # The backward pass in this thread saves a hand-over, and a second cache of cuDNN's plans.
        with torch.cuda.stream(busy[0][0]), torch.autograd.set_multithreading_enabled(False):
            while busy:
                stream, work = busy.popleft()
                torch.cuda.set_stream(stream)
                if next(work, StopIteration) is not StopIteration:
                    busy.append((stream, work))

    def _work(
        self, number: int, run: RunClient, queue: list[int], recorded: bool
    ) -> Iterator[None]:
        if number not in self._executors:
            self._executors[number] = Executor(
                self._replicas.make(), Recorder(_stream(number)[1].pool())
            )
        executor = (
            self._executors[number] if recorded else Executor(self._executors[number].replica)
        )
        yield from chain.from_iterable(run(client, executor) for client in queue)


def after_all_streams() -> torch.cuda.StreamContext:
    """Wait for every stream, to read the clients' results.

    PyTorch caches freed memory for each stream apart, so reading always on the default stream
    keeps one such cache, not sixteen.
    """
    torch.cuda.synchronize()
    return torch.cuda.stream(torch.cuda.default_stream())


def streams_that_fit(cfg: Config, spec: ModelSpec, largest: int) -> int:
    """How many clients of up to `largest` images train at once.

    One, for a backbone that is not ours: its forward pass may do what a CUDA graph can't record.
    """
    if not spec.built_in:
        return 1
    pixels = min(largest, cfg.local.batch_size) * spec.size**2 * passes_per_step(cfg, partners=3)
    cost = pixels * (1 if spec.backbone == "cnn" else RESNET_COST)
    return min(max(1, PIXELS // cost), MOST_STREAMS)


def deal(sizes: dict[int, int], met: list[set[int]], batch_size: int) -> list[list[int]]:
    """The clients of each stream, with about equal work in all.

    `met` holds the client sizes that each stream has trained on, and so has recordings for. A
    client prefers such a stream, even if that has up to a batch more work than the emptiest.
    """
    queues: list[list[int]] = [[] for _ in met]
    loads = [0] * len(met)
    for client, size in sorted(sizes.items(), key=lambda each: -each[1]):
        favour = min(size, batch_size) + 0.5
        costs = [load - favour * (size in known) for load, known in zip(loads, met, strict=True)]
        best = costs.index(min(costs))
        queues[best].append(client)
        loads[best] += size
        met[best].add(size)
    return queues


@cache
def _stream(number: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """All models share the streams. The graph keeps the stream's pool of memory alive."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        keeper.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device="cuda")
        keeper.capture_end()
    return stream, keeper
