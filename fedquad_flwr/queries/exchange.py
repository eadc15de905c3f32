"""The server's end of every query: ask, validate, combine, and apply the quorum."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import torch

from fedquad_flwr.config.limits import MAX_IMAGES
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.heartbeat import Heartbeat
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.participation import share_of
from fedquad_flwr.queries.catalogue import TRAINING
from fedquad_flwr.queries.declaration import Combine, Query
from fedquad_flwr.queries.messages import BadReply, Reply, Task, carry
from fedquad_flwr.queries.recipients import ClientStates, Recipients
from fedquad_flwr.queries.sums import WeightedSum
from fedquad_flwr.queries.validation import validate
from fedquad_flwr.tensors import Tensors, nest, size_in_bytes, under

log = logging.getLogger(__name__)


@dataclass
class Exchange:
    """One query, put to some clients. `run` carries it out, and leaves these results:

    mean, sums: the fields that are averaged and those that are added, over all who delivered.
    each: by client, its other fields. A group's are under its first client.
    missing: by client, why it has not delivered.
    bytes: `down` and `up`, as if each client had a message of its own and kept its state.
    """

    query: Query
    recipients: Recipients
    images: dict[int, int]  # for each client that is asked, the images that it answers about
    common: Tensors = field(default_factory=dict)  # what every client gets
    details: dict[str, Any] = field(default_factory=dict)  # the same, for plain values
    _: KW_ONLY
    round: int = 0
    spec: ModelSpec | None = None  # of the model that is sent, if it isn't the run's own
    states: ClientStates = field(default_factory=dict[int, Tensors])  # sent, and then replaced
    group_size: int = sys.maxsize  # about the most clients in one message
    separately: bool = False  # each client's update reaches the server, and stays in `updates`
    decode: Callable[[Tensors], Tensors] | None = None  # restores each client's encoded update
    check: Callable[[Task, Tensors], None] | None = None  # may refuse an update with BadReply

    def __post_init__(self) -> None:
        to, planned = self.recipients, sum(self.images.values())
        how = {"planned": planned, "apart": self.separately or bool(self.decode)}
        self.task = Task(
            self.query.kind, to.cfg, self.spec or to.spec, self.round,
            details=self.details | how, tensors=self.common,
        )  # fmt: skip
        self.cfg, self.timeout, self.sum = to.cfg, to.timeout, WeightedSum(planned)
        self.occasion = f"round {self.round}" if self.query is TRAINING else self.query.title
        self.mean, self.sums, self.updates = Tensors(), Tensors(), dict[int, Tensors]()
        self.each: dict[int, dict[str, Any]] = {}
        self.missing = dict.fromkeys(self.images, "no answer in time")
        self.bytes = {"down": 0, "up": 0}
        self._heartbeat = Heartbeat()

    def run(self) -> Self:
        link = self.recipients.link
        self.mean = link.play(self) if self.query is TRAINING else carry(link, self)
        return self

    def plan(self) -> Iterator[Task]:
        """A task for each group of clients, built only when the transport takes it."""
        asked, to = list(self.images), self.recipients
        for group in to.groups(asked, self.group_size):
            own: Tensors = {}
            for client in group:
                own |= nest(f"state/{client}", self.states.get(client) or {})
            details, tensors = dict(self.task.details), own | self.common
            if task := to.address(
                replace(self.task, clients=group, details=details, tensors=tensors)
            ):
                self.bytes["down"] += len(group) * size_in_bytes(self.common)
                yield task
            else:
                self.missing |= dict.fromkeys(group, "not connected")

    def fold(self, task: Task, reply: Reply) -> None:
        """Take in a reply. A bad one changes nothing but `missing`."""
        try:
            if reply.error is not None:
                raise BadReply(reply.error)
            done = self._outcomes(task, reply)
            if self.task.details["apart"] and len(task.clients) > 1:
                for client, images in done.items():  # as if each had replied by itself
                    said = {"outcomes": [images], "seconds": reply.details["seconds"] / len(done)}
                    own = Reply(said, under(f"apart/{client}", reply.tensors))
                    self.fold(replace(task, clients=[client]), own)
            elif done:
                self._take(task, reply, done)
        except BadReply as error:
            self.missing |= dict.fromkeys(task.clients, str(error))
        if self.missing:  # a round of many short tasks has no other sign of life
            asked, delivered = len(self.images), len(self.images) - len(self.missing)
            line = f"{self.occasion}: {delivered:,} of {asked:,} clients have delivered"
            self._heartbeat.say(line, delivered / asked)

    def finish(self) -> Tensors:
        """Log who is left out, and stop the run without a quorum. Returns the mean."""
        name, asked = self.recipients.name, len(self.images)
        for client, reason in list(self.missing.items())[:20] if self.query.failure else ():
            log.warning("%s: %s %s: %s", self.occasion, name(client), self.query.failure, reason)
        delivered = asked - len(self.missing)
        needed = math.ceil(share_of(self.cfg.faults.quorum, asked))
        if self.query.quorum and delivered < needed:
            reason = Counter(self.missing.values()).most_common(1)[0][0]
            client = next(client for client, why in self.missing.items() if why == reason)
            raise FedQuadError(
                f"{self.occasion}: {delivered} of {asked} clients delivered, and the quorum is "
                f"{needed} ({name(client)}: {reason})"
            )
        return self.sum.mean()

    def _outcomes(self, task: Task, reply: Reply) -> dict[int, int]:
        """The clients that the reply answers for, each with the images that it claims."""
        outcomes = reply.details.get("outcomes", [self.images[each] for each in task.clients])
        if not isinstance(outcomes, list) or len(outcomes) != len(task.clients):
            raise BadReply("its reply is malformed")
        by_client = dict(zip(task.clients, outcomes, strict=True))
        self.missing |= {c: str(why) for c, why in by_client.items() if not isinstance(why, int)}
        return {client: each for client, each in by_client.items() if isinstance(each, int)}

    def _take(self, task: Task, reply: Reply, done: dict[int, int]) -> None:
        sent, first = reply.details | reply.tensors, task.clients[0]
        at_site, lone = not self.recipients.link.simulated, len(task.clients) == 1
        validate(self.query, self.task, at_site, sent, self.images[first] if lone else None)
        if as_sent := under("update", reply.tensors):
            update = self.decode(as_sent) if self.decode else as_sent
            if self.check:
                self.check(self.task, update)
            before = self.sum.values
            if lone:
                self.sum.add(update, self._weight(first, done[first]))
            else:
                self.sum.merge(update, sum(done.values()), len(done))
            self.bytes["up"] += size_in_bytes(as_sent) if lone else 4 * (self.sum.values - before)
            if self.separately:
                self.updates[first] = update
        for each in self.query.fields:
            if each.combine is not Combine.MEAN and each.name in reply.tensors:
                self.bytes["up"] += reply.tensors[each.name].nbytes
            if each.combine is Combine.SUM and each.name in sent:
                self.sums[each.name] = self.sums.get(each.name, torch.tensor(0)) + sent[each.name]
            elif each.combine is Combine.EACH and each.name in sent:
                self.each.setdefault(first, {})[each.name] = sent[each.name]
        for client in done:
            del self.missing[client]
            if state := under(f"state/{client}", reply.tensors):
                self.states[client] = state
        if sent.get("lost_state"):
            log.warning("%s has lost its client state, and began anew", self.recipients.name(first))

    def _weight(self, client: int, claimed: int) -> int:
        """The size that the client joined with, whatever it says now."""
        if not 0 < claimed <= MAX_IMAGES:
            raise BadReply(f"it reports {claimed} images")
        if claimed != self.images[client]:
            log.warning(
                "%s: %s reports %d images, and counts for the %d that it joined with",
                self.occasion, self.recipients.name(client), claimed, self.images[client],
            )  # fmt: skip
        return self.images[client]
