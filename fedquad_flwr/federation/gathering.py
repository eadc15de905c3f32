"""Ask some clients for an update each, and average what they deliver, if there is a quorum."""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator

from fedquad_flwr.data.limits import MAX_IMAGES
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sums import BadUpdate, WeightedSum
from fedquad_flwr.federation.vetting import check_shares
from fedquad_flwr.participation import share_of
from fedquad_flwr.tensors import Tensors, size_in_bytes, under

log = logging.getLogger(__name__)


class Gathering(ABC):
    """`common` is what every client gets. `occasion` names the exchange in the log."""

    def __init__(
        self, population: Population, asked: list[int], common: Tensors, occasion: str
    ) -> None:
        self.population, self.asked, self.common = population, asked, common
        self.cfg, self.timeout, self.occasion = population.cfg, population.timeout, occasion
        # Each client that has not delivered, and why.
        self.missing = dict.fromkeys(asked, "no answer in time")
        self.sum = WeightedSum(int(population.sizes[asked].sum()))
        self.bytes = {"down": 0, "up": 0}

    @abstractmethod
    def task(self, group: list[int]) -> Task:
        """With the tensors that are these clients' own."""

    @abstractmethod
    def inspect(self, task: Task, reply: Reply) -> None:
        """Raise BadUpdate unless the reply's update is what was asked for."""

    def group_size(self) -> int:
        """The most clients in one message."""
        return max(1, len(self.asked))

    def plan(self) -> Iterator[Task]:
        """One task for each group, built only when it is taken."""
        for group in self.population.groups(self.asked, self.group_size()):
            task = self.task(group)
            sent = len(group) * size_in_bytes(self.common) + size_in_bytes(task.tensors)
            task.tensors |= self.common
            task.details["planned"] = self.sum.planned
            if addressed := self.population.address(task):
                self.bytes["down"] += sent
                yield addressed
            else:
                self.missing |= dict.fromkeys(group, "not connected")

    def fold(self, task: Task, reply: Reply) -> None:
        try:
            for client in self._add(task, reply):
                del self.missing[client]
        except BadUpdate as error:
            self.missing |= dict.fromkeys(task.clients, str(error))

    def check_quorum(self) -> None:
        name = self.population.name
        for client, reason in list(self.missing.items())[:20]:
            log.warning("%s: %s is left out: %s", self.occasion, name(client), reason)
        delivered = len(self.asked) - len(self.missing)
        needed = math.ceil(share_of(self.cfg.faults.quorum, len(self.asked)))
        if delivered < needed:
            reason = Counter(self.missing.values()).most_common(1)[0][0]
            client = next(client for client, why in self.missing.items() if why == reason)
            raise FedQuadError(
                f"{self.occasion}: {delivered} of {len(self.asked)} clients delivered, and the "
                f"quorum is {needed} ({name(client)}: {reason})"
            )

    def _add(self, task: Task, reply: Reply) -> list[int]:
        """Check a reply and add it to the sum. Returns the clients that are in it."""
        if reply.error is not None:
            raise BadUpdate(reply.error)
        outcomes = reply.details.get("outcomes")  # for each client its images, or why it failed
        if not isinstance(outcomes, list) or len(outcomes) != len(task.clients):
            raise BadUpdate("its reply is malformed")
        by_client = dict(zip(task.clients, outcomes, strict=True))
        done = {client: each for client, each in by_client.items() if isinstance(each, int)}
        self.missing |= {c: str(why) for c, why in by_client.items() if c not in done}
        if done:
            self.inspect(task, reply)
            update, before = under("update", reply.tensors), self.sum.values
            if len(task.clients) == 1:
                check_shares(update)
                self.sum.add(update, self._weight(task.clients[0], outcomes[0]))
            else:
                self.sum.merge(update, sum(done.values()), len(done))
            # As if each had sent its own, so that the count doesn't depend on the grouping.
            self.bytes["up"] += 4 * (self.sum.values - before)
        return list(done)

    def _weight(self, client: int, claimed: int) -> int:
        """The size that the client joined with, whatever it says now."""
        joined = int(self.population.sizes[client])
        if not 0 < claimed <= MAX_IMAGES:
            raise BadUpdate(f"it reports {claimed} images")
        if claimed != joined:
            log.warning(
                "%s: %s reports %d images, and counts for the %d that it joined with",
                self.occasion, self.population.name(client), claimed, joined,
            )  # fmt: skip
        return joined
