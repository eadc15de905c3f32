"""The Ray workers behind the simulated nodes: how many, where, and what if one dies."""

import logging
import math
import os
import sys
import threading
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
from flwr.app import Context, Message
from flwr.simulation.ray_transport.ray_actor import ClientAppActor

from fedquad_flwr.errors import FedQuadError, Interrupted

log = logging.getLogger(__name__)

ATTEMPTS = 3


@dataclass(frozen=True)
class Needs:
    """What the runs ask of Ray. Flower starts it before it knows them; we wait for this."""

    address: str | None
    gpus: bool  # if there are any
    clients: int  # that may train at once: more workers would idle


def start_ray(address: str | None, init_args: dict[str, Any]) -> None:
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # Ray's coming default
    options: dict[str, Any] = {"logging_level": logging.ERROR} | init_args
    if address:
        options = {key: value for key, value in options.items() if not key.startswith("num_")}
        try:
            ray.init(address, **options)
        except ConnectionError as error:
            raise FedQuadError(
                f"no Ray cluster answers at runtime.ray_address={address}"
            ) from error
        return
    # The API server asks the cloud metadata address where it runs, even with usage reports off.
    # Neither it nor the autoscaler is of use on one machine, which "local" makes sure this is.
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # listen on loopback alone
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
    ):
        ray.init("local", include_dashboard=False, **options)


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


class Pool:
    """A worker takes several messages at once, so that its lanes never run dry."""

    def __init__(self, needs: Needs, asked: dict[str, float]) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        use_gpus = needs.gpus and any("GPU" in node for node in nodes)
        if use_gpus and not needs.address:
            import torch

            use_gpus = torch.cuda.is_available()  # this build of PyTorch may lack CUDA
        self.resources = place(nodes, asked, use_gpus)[: needs.clients]
        if not self.resources:
            raise FedQuadError(f"Ray has no room for a worker with {asked}")
        self.cores = int(sum(each["num_cpus"] for each in self.resources))
        self.on_gpus = use_gpus
        self.depth = 2 * max(1, math.ceil(asked["num_cpus"]))
        self._actors = [self._start(each) for each in self.resources]
        self._loads = dict.fromkeys(range(len(self._actors)), 0)
        self._lock = threading.Condition()

    def run(self, app: Any, message: Message, context: Context) -> tuple[Message, Context]:
        with self._lock:
            slot = min(self._loads, key=self._loads.__getitem__)
            self._loads[slot] = self._loads.pop(slot) + 1  # to the back, so that ties take turns
        try:
            for _ in range(ATTEMPTS):
                if not self.resources:
                    raise Interrupted
                actor = self._actors[slot]
                try:
                    return ray.get(actor.run.remote(app, message, "", context))[1:]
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

    def _replace(self, slot: int, dead: Any) -> None:
        with self._lock:
            if self.resources and self._actors[slot] is dead:
                log.warning("a Ray worker died: starting another, which trains its clients again")
                ray.kill(dead)
                self._actors[slot] = self._start(self.resources[slot])

    def _start(self, resources: dict[str, float]) -> Any:
        path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100

        def prepare() -> None:
            # Ray puts the working directory first, where another checkout may lie.
            sys.path[:0] = path
            __import__("fedquad_flwr.flower.codec")
            __import__("fedquad_flwr.federation.worker")

        options = resources | {"max_concurrency": self.depth}
        return ClientAppActor.options(**options).remote(prepare)  # type: ignore[attr-defined]
