"""The Ray workers behind the simulated nodes: how many, where, and what if one dies."""

import logging
import math
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedquad_flwr.errors import FedQuadError, Interrupted

log = logging.getLogger(__name__)

ATTEMPTS = 3
GPU_TEST_SECONDS = 60  # a worker that has yet to start by then is taken on trust


@dataclass(frozen=True)
class Needs:
    """What the runs ask of Ray. Flower starts it before it knows them; we wait for this."""

    address: str | None
    gpus: bool  # if there are any
    clients: int  # that may train at once: more workers would idle
    threads: int = 1  # the most that one client may train on
    modules: tuple[str, ...] = ()  # slow to import, so workers do that while the server prepares


def place(
    nodes: list[dict[str, float]], asked: dict[str, float], use_gpus: bool
) -> list[dict[str, float]]:
    """The resources of each worker. With GPUs, one worker a GPU unless a share was asked for."""
    nodes = [node for node in nodes if node.get("GPU" if use_gpus else "CPU")]
    gpus = (asked.get("num_gpus") or 1) if use_gpus else 0
    workers: list[dict[str, float]] = []
    for node in nodes:
        cpus = node.get("CPU", 0)
        if use_gpus:
            count = int(node["GPU"] / gpus + 1e-9)
            shares = [min(asked["num_cpus"], cpus // max(count, 1))] * count
        else:
            count = math.ceil(cpus / asked["num_cpus"])
            shares = [min(asked["num_cpus"], cpus - n * asked["num_cpus"]) for n in range(count)]
        workers += [{"num_cpus": share, "num_gpus": gpus} for share in shares]
    return sorted(workers, key=lambda each: -each["num_cpus"])


def widened(
    nodes: list[dict[str, float]], asked: dict[str, float], needs: Needs
) -> dict[str, float]:
    """With fewer clients than workers, each worker takes the cores that its client can use."""
    each = sum(node.get("CPU", 0) for node in nodes) // needs.clients
    return asked | {"num_cpus": max(asked["num_cpus"], min(each, needs.threads))}


@ray.remote
class ClientAppActor:
    """A worker's process."""

    def __init__(self, path: list[str], modules: tuple[str, ...]) -> None:
        sys.path[:0] = path  # Ray puts the working directory first, where another checkout may lie
        # Only now: Ray would import whatever this class names before it gets here.
        from fedquad_flwr.collector import collector_paused

        with collector_paused(own_process=True):
            for name in ("fedquad_flwr.flower.records", "fedquad_flwr.simulation.worker", *modules):
                __import__(name)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class ActorPool:
    """A worker takes several messages at once, so that its executors never run dry."""

    def __init__(self, needs: Needs, asked: dict[str, float]) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._modules = needs.modules
        self.depth = 2 * max(1, math.ceil(asked["num_cpus"]))
        self.on_gpus = needs.gpus and any("GPU" in node for node in nodes)
        if self.on_gpus and not needs.address:
            import torch

            self.on_gpus = torch.cuda.is_available()  # this build of PyTorch may lack CUDA
        workers = self._on_gpus(place(nodes, asked, True), needs.clients) if self.on_gpus else []
        if not workers:
            self.on_gpus = False
            places = place(nodes, widened(nodes, asked, needs), False)[: needs.clients]
            workers = [(each, self._start(each)) for each in places]
        if not workers:
            raise FedQuadError(f"Ray has no room for a worker with {asked}")
        self.resources = [resources for resources, _ in workers]
        self.cores = int(sum(each["num_cpus"] for each in self.resources))
        self._actors = [actor for _, actor in workers]
        self._loads = dict.fromkeys(range(len(self._actors)), 0)
        self._lock = threading.Condition()

    def run(self, app: ClientApp, message: Message, context: Context) -> tuple[Message, Context]:
        with self._lock:
            slot = min(self._loads, key=self._loads.__getitem__)
            self._loads[slot] = self._loads.pop(slot) + 1  # to the back, so that ties take turns
        try:
            for _ in range(ATTEMPTS):
                if not self.resources:
                    raise Interrupted
                actor = self._actors[slot]
                try:
                    return ray.get(actor.call.remote(app, message, context)), context
                except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
                    self._replace(slot, actor)
            raise FedQuadError(f"its Ray worker died {ATTEMPTS} times; is there enough memory?")
        finally:
            with self._lock:
                self._loads[slot] -= 1
                self._lock.notify_all()

    def close(self) -> None:
        """Waits for the calls under way: one that outlived Ray would start it again."""
        with self._lock:
            self.resources = []
            for actor in self._actors:
                ray.kill(actor)
            self._lock.wait_for(lambda: not any(self._loads.values()), 10)

    def _on_gpus(self, places: list[dict[str, float]], most: int) -> list[tuple[Any, Any]]:
        """The resources and actor of up to `most` workers whose GPUs work."""
        working: list[tuple[Any, Any]] = []
        faulty: list[Any] = []
        while batch := places[len(working) + len(faulty) :][: most - len(working)]:
            actors = [self._start(each) for each in batch]
            for resources, actor, fault in zip(batch, actors, _gpu_faults(actors), strict=True):
                if fault:
                    log.warning("A GPU is left out: %s", fault)
                    faulty.append(actor)  # it holds its GPU for now, so that the next gets another
                else:
                    working.append((resources, actor))
        for actor in faulty:
            ray.kill(actor)
        return working

    def _replace(self, slot: int, dead: Any) -> None:
        with self._lock:
            if self.resources and self._actors[slot] is dead:
                log.warning("a Ray worker died: starting another, which trains its clients again")
                ray.kill(dead)
                self._actors[slot] = self._start(self.resources[slot])

    def _start(self, resources: dict[str, float]) -> Any:
        path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        options = resources | {"max_concurrency": self.depth}
        actor = ClientAppActor.options(**options)  # type: ignore[attr-defined]
        return actor.remote(path, self._modules)


def _gpu_faults(actors: list[Any]) -> list[str | None]:
    def test() -> str | None:
        from fedquad_flwr.client.device import gpu_fault

        return gpu_fault()

    def outcome(call: Any) -> str | None:
        try:
            return ray.get(call)
        except ray.exceptions.RayActorError:
            return "its worker died on trying it"

    calls = [actor.call.remote(test) for actor in actors]
    answered, _ = ray.wait(calls, num_returns=len(calls), timeout=GPU_TEST_SECONDS)
    return [outcome(call) if call in answered else None for call in calls]
