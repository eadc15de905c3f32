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
from fedquad_flwr.queries.masking import summed_part
from fedquad_flwr.queries.messages import BadReply, Reply, Round, Task, carry
from fedquad_flwr.queries.private import PRIVATE
from fedquad_flwr.queries.recipients import ClientStates, Recipients
from fedquad_flwr.queries.sums import WeightedSum, check_finite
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
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # that the query leaves open
    own_details: dict[int, dict[str, Any]] = field(default_factory=dict)  # for lone clients

    def __post_init__(self) -> None:
        to, planned = self.recipients, sum(self.images.values())
        self.common = self.common | to.inherited
        how = {"planned": planned, "apart": self.separately or bool(self.decode)}
        how["summed"] = 0 if self.separately else to.giving_cover(self.images)
        self.task = Task(
            self.query.kind, to.cfg, self.spec or to.spec, self.round,
            details=self.details | how, tensors=self.common,
        )  # fmt: skip
        self.cfg, self.timeout, self.sum = to.cfg, to.timeout, WeightedSum(planned)
        self.trains = self.query is TRAINING or (self.query is PRIVATE and self.round > 0)
        self.occasion = f"round {self.round}" if self.trains else self.query.title
        self.mean, self.sums, self.updates = Tensors(), Tensors(), dict[int, Tensors]()
        self.each: dict[int, dict[str, Any]] = {}
        self.missing = dict.fromkeys(self.images, "no answer in time")
        self.bytes = {"down": 0, "up": 0}
        self._heartbeat = Heartbeat()

    def run(self) -> Self:
        self.mean = self.recipients.gather(self)
        return self

    def carry(self, round_: Round) -> Tensors:
        """Send the tasks of this exchange, or of a secure sum that stands in for it."""
        link = self.recipients.link
        return link.play(round_) if self.trains else carry(link, round_)

    def plan(
        self, only: list[int] | None = None, more: dict[str, Any] | None = None
    ) -> Iterator[Task]:
        """A task for each group of clients, built only when the transport takes it.

        A secure sum may ask `only` some of the clients, and has `more` details for them.
        """
        to = self.recipients
        for group in to.groups(list(self.images) if only is None else only, self.group_size):
            own: Tensors = {}
            for client in group:
                own |= nest(f"state/{client}", self.states.get(client) or {})
            details = self.task.details | (more or {}) | self.own_details.get(group[0], {})
            if task := to.address(
                replace(self.task, clients=group, details=details, tensors=own | self.common)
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
        # A round of many short tasks has no other sign of life. A private one's size is secret.
        if self.missing and self.query is not PRIVATE:
            asked, delivered = len(self.images), len(self.images) - len(self.missing)
            line = f"{self.occasion}: {delivered:,} of {asked:,} clients have delivered"
            self._heartbeat.say(line, delivered / asked)

    def finish(self) -> Tensors:
        """Log who is left out, and stop the run without a quorum. Returns the mean."""
        self.require([client for client in self.images if client not in self.missing])
        self._log_missing(self.missing)
        return self.sum.mean()

    def require(self, clients: list[int], least: int = 0, rule: str = "") -> None:
        """Stop the run unless these clients are a quorum, and as many as the `rule` needs."""
        asked = len(self.images)
        quorum = math.ceil(share_of(self.cfg.faults.quorum, asked)) if self.query.quorum else 0
        if len(clients) >= max(quorum, least):
            return
        missing = {client: why for client, why in self.missing.items() if client not in clients}
        self._log_missing(missing)
        rule = f"the quorum is {quorum}" if len(clients) < quorum else rule
        if not missing:
            raise FedQuadError(f"{self.occasion}: only {asked} sites take part, and {rule}")
        reason = Counter(missing.values()).most_common(1)[0][0]
        client = next(client for client, why in missing.items() if why == reason)
        raise FedQuadError(
            f"{self.occasion}: {len(clients)} of {asked} clients delivered, and {rule} "
            f"({self.recipients.name(client)}: {reason})"
        )

    def take_sum(self, task: Task, opened: Tensors, clients: list[int]) -> None:
        """Take in the total of these clients' summed fields, or raise BadReply."""
        images, partial = sum(self.images[client] for client in clients), under("update", opened)
        if partial:
            self.sum.merge(partial, images, len(clients))
        self.sums = {key: each for key, each in opened.items() if not key.startswith("update/")}
        check_finite(mean := self.sum.mean())
        validate(summed_part(self.query), task, True, nest("update", mean) | self.sums, images)

    def take_rest(self, reply: Reply, clients: list[int]) -> None:
        """Take in what a reply holds beside its update. Its clients have then delivered."""
        sent, first = reply.details | reply.tensors, clients[0]
        for each in self.query.fields:
            if each.combine is not Combine.MEAN and each.name in reply.tensors:
                self.bytes["up"] += reply.tensors[each.name].nbytes
            if each.combine is Combine.SUM and each.name in sent:
                self.sums[each.name] = self.sums.get(each.name, torch.tensor(0)) + sent[each.name]
            elif each.combine is Combine.EACH and each.name in sent:
                self.each.setdefault(first, {})[each.name] = sent[each.name]
        for client in clients:
            del self.missing[client]
            if state := under(f"state/{client}", reply.tensors):
                self.states[client] = state
        if sent.get("lost_state"):
            log.warning("%s has lost its client state, and began anew", self.recipients.name(first))

    def _log_missing(self, missing: dict[int, str]) -> None:
        name = self.recipients.name
        for client, reason in list(missing.items())[:20] if self.query.failure else ():
            log.warning("%s: %s %s: %s", self.occasion, name(client), self.query.failure, reason)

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
        self.take_rest(reply, list(done))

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
