"""The server's side of a round: plan the tasks, fold in the replies, make the new model."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.selection import drop_out, select, share_of
from fedquad_flwr.federation.server_optimizer import server_step
from fedquad_flwr.federation.statistics import class_means
from fedquad_flwr.federation.sums import BadUpdate, WeightedSum
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.tensors import Tensors, nest, size_in_bytes, under

log = logging.getLogger(__name__)

GEOMETRY = ("intra", "inter", "separation", "effective_rank")


class ClientStates(Protocol):
    """A dict will do; a run keeps them in files."""

    def get(self, client: int, /) -> Tensors | None: ...

    def __setitem__(self, client: int, state: Tensors, /) -> None: ...


@dataclass
class ServerState:
    weights: Tensors
    round: int = 0  # the last one finished
    shared: Tensors = field(default_factory=dict)  # the method's; clients get it with the model
    optimizer: Tensors = field(default_factory=dict)


class Coordinator:
    """The round after `state.round`. `finish` moves the state on."""

    def __init__(
        self,
        population: Population,
        state: ServerState,
        client_states: ClientStates,
        measure_local_models: bool = False,
    ) -> None:
        self._started = time.perf_counter()
        self.population, self.state, self.client_states = population, state, client_states
        self.cfg, self.timeout = population.cfg, population.timeout
        self.round = state.round + 1
        selected = select(self.cfg, population.sizes, self.round)
        self.dropped = drop_out(self.cfg, selected, self.round)
        self.asked = sorted(set(selected) - set(self.dropped))
        # Each client that has not delivered, and why.
        self.missing = dict.fromkeys(self.asked, "no answer in time")
        self.sum = WeightedSum(int(population.sizes[self.asked].sum()))
        self.details = {"planned": self.sum.planned, "geometry": measure_local_models}
        self.bytes = {"down": 0, "up": 0}
        self.client_seconds = 0.0

    def plan(self) -> Iterator[Task]:
        """One task for each group, built only when it is taken."""
        common = nest("weights", self.state.weights) | nest("shared", self.state.shared)
        for group in self.population.groups(self.asked, size_in_bytes(common)):
            own: Tensors = {}
            for client in group:
                own |= nest(f"state/{client}", self.client_states.get(client) or {})
            spec, details = self.population.spec, dict(self.details)
            task = Task("train", self.cfg, spec, self.round, group, details, common | own)
            if addressed := self.population.address(task):
                self.bytes["down"] += len(group) * size_in_bytes(common) + size_in_bytes(own)
                yield addressed
            else:
                self.missing |= dict.fromkeys(group, "not connected")

    def fold(self, task: Task, reply: Reply) -> None:
        try:
            trained = self._add(task, reply)
        except BadUpdate as error:
            self.missing |= dict.fromkeys(task.clients, str(error))
            return
        seconds = reply.details.get("seconds")
        self.client_seconds += seconds if isinstance(seconds, float) and seconds < math.inf else 0
        for client in trained:
            del self.missing[client]
            if state := under(f"state/{client}", reply.tensors):
                self.client_states[client] = state
                self.bytes["up"] += size_in_bytes(state)

    def finish(self) -> dict[str, Any]:
        """The round's line of metrics.jsonl."""
        self._check_quorum()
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

    def _add(self, task: Task, reply: Reply) -> list[int]:
        """Check a reply and add it to the sum. Returns the clients that are in it."""
        if reply.error is not None:
            raise BadUpdate(reply.error)
        outcomes = reply.details.get("outcomes")  # for each client its images, or why it failed
        if not isinstance(outcomes, list) or len(outcomes) != len(task.clients):
            raise BadUpdate("its reply is malformed")
        by_client = dict(zip(task.clients, outcomes, strict=True))
        trained = {client: each for client, each in by_client.items() if isinstance(each, int)}
        self.missing |= {c: str(why) for c, why in by_client.items() if c not in trained}
        if trained:
            update = under("update", reply.tensors)
            expected = nest("weights", self.state.weights) | {"reported/loss": torch.zeros(())}
            for name, tensor in expected.items():
                if name not in update or update[name].shape != tensor.shape:
                    raise BadUpdate(f"its {name} has the wrong shape")
            self.population.inspect(task, reply, expected | nest("shared", self.state.shared))
            add = self.sum.add if len(task.clients) == 1 else self.sum.merge
            add(update, sum(trained.values()))
            # As if each had sent its own, so that the count doesn't depend on the grouping.
            self.bytes["up"] += len(trained) * 4 * sum(each.numel() for each in update.values())
        return list(trained)

    def _check_quorum(self) -> None:
        name = self.population.name
        for client, reason in list(self.missing.items())[:20]:
            log.warning("round %d: %s is left out: %s", self.round, name(client), reason)
        delivered = len(self.asked) - len(self.missing)
        needed = math.ceil(share_of(self.cfg.faults.quorum, len(self.asked)))
        if delivered < needed:
            reason = Counter(self.missing.values()).most_common(1)[0][0]
            client = next(client for client, why in self.missing.items() if why == reason)
            raise FedQuadError(
                f"round {self.round}: {delivered} of {len(self.asked)} clients delivered, and the "
                f"quorum is {needed} ({name(client)}: {reason})"
            )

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
