"""The server's side of a round: plan the tasks, fold in the replies, make the new model."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fedquad_flwr.federation.gathering import Gathering
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.selection import attending
from fedquad_flwr.federation.server_optimizer import server_step
from fedquad_flwr.federation.statistics import class_means
from fedquad_flwr.federation.sums import BadUpdate
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.tensors import Tensors, nest, size_in_bytes, under

GEOMETRY = ("intra", "inter", "separation", "effective_rank")
STATE_BYTES = 7 << 20  # in one message, which is copied several times on its way


class ClientStates(Protocol):
    """A dict will do; a run keeps them in files."""

    def __len__(self) -> int: ...

    def get(self, client: int, /) -> Tensors | None: ...

    def __setitem__(self, client: int, state: Tensors, /) -> None: ...


@dataclass
class ServerState:
    weights: Tensors
    round: int = 0  # the last one finished
    shared: Tensors = field(default_factory=dict)  # the method's; clients get it with the model
    optimizer: Tensors = field(default_factory=dict)


class Coordinator(Gathering):
    """The round after `state.round`. `finish` moves the state on."""

    def __init__(
        self,
        population: Population,
        state: ServerState,
        client_states: ClientStates,
        measure_local_models: bool = False,
    ) -> None:
        self._started = time.perf_counter()
        self.state, self.client_states, self.round = state, client_states, state.round + 1
        asked, self.dropped = attending(population.cfg, population.sizes, self.round)
        common = nest("weights", state.weights) | nest("shared", state.shared)
        super().__init__(population, asked, common, f"round {self.round}")
        self.measure_local_models, self.client_seconds = measure_local_models, 0.0

    def task(self, group: list[int]) -> Task:
        own: Tensors = {}
        for client in group:
            own |= nest(f"state/{client}", self.client_states.get(client) or {})
        details = {"geometry": self.measure_local_models}
        return Task("train", self.cfg, self.population.spec, self.round, group, details, own)

    def group_size(self) -> int:
        """Each client with state brings about a model's worth. Round 1 shows whether they do."""
        if self.client_states:
            return max(1, STATE_BYTES // size_in_bytes(self.common))
        if self.round == 1:
            return max(1, 8 * STATE_BYTES // size_in_bytes(self.common))
        return super().group_size()

    def inspect(self, task: Task, reply: Reply) -> None:
        update = under("update", reply.tensors)
        expected = nest("weights", self.state.weights) | {"reported/loss": torch.zeros(())}
        for name, tensor in expected.items():
            if name not in update or update[name].shape != tensor.shape:
                raise BadUpdate(f"its {name} has the wrong shape")
        self.population.inspect(task, reply, self.common)

    def fold(self, task: Task, reply: Reply) -> None:
        super().fold(task, reply)
        seconds = reply.details.get("seconds")
        self.client_seconds += seconds if isinstance(seconds, float) and seconds < math.inf else 0
        for client in task.clients:
            if client not in self.missing and (state := under(f"state/{client}", reply.tensors)):
                self.client_states[client] = state
                self.bytes["up"] += size_in_bytes(state)

    def finish(self) -> dict[str, Any]:
        """The round's line of metrics.jsonl."""
        self.check_quorum()
        reported = self._update_model() if self.sum.images else {}
        self.state.round = self.round
        line = {
            "round": self.round,
            "clients": [client for client in self.asked if client not in self.missing],
            "dropped": self.dropped,
            "missing": self.missing,
            "images": self.sum.images,
            "train_seconds": time.perf_counter() - self._started,
            "client_seconds": self.client_seconds,
            "bytes": self.bytes,
        }
        for name in ("loss", "quadruplet_share"):
            line[name] = reported[name].item() if name in reported else None
        if "geometry" in reported:
            line["local_embedding"] = dict(
                zip(GEOMETRY, reported["geometry"].tolist(), strict=True)
            )
        return line

    def _update_model(self) -> Tensors:
        state, mean = self.state, self.sum.mean()
        weights = under("weights", mean)
        weights["counters"] = weights["counters"].round()
        weights["parameters"] = server_step(
            self.cfg.server, state.weights["parameters"], weights["parameters"], state.optimizer
        )
        state.weights = weights
        reported = under("reported", mean) | class_means(mean)
        for term in build_terms(self.cfg.method):
            term.merge(state.shared, reported, self.sum.images / int(self.population.sizes.sum()))
        return reported
