"""Carries tasks over a Flower grid, and hands back each reply as it comes."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count, islice
from typing import TYPE_CHECKING

from flwr.app import Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedquad_flwr.data.dataset import some
from fedquad_flwr.flower.records import (
    Packer,
    decode_arrays,
    decode_reply,
    encode_arrays,
    encode_config,
    encode_task,
    printable,
)
from fedquad_flwr.flower.strategy import Aggregate, FedQuadStrategy
from fedquad_flwr.queries.messages import Reply, Round, Task
from fedquad_flwr.tensors import Tensors

if TYPE_CHECKING:
    from fedquad_flwr.flower.engine import Engine

log = logging.getLogger(__name__)

NOTICE_SECONDS = 60.0  # between the lines that say which sites we wait for
POLL_SECONDS = 0.2  # at a stock SuperLink. Ours, like a simulation, says when a reply is there
SILENCES = 2  # time limits in a row that a site may miss before we stop waiting for it
PING_SECONDS = 86_400.0
# Flower discards a reply once its message has expired, even one that came in time and only waits
# to be fetched behind another site's slow upload. So tasks never expire, and we keep the time.
TASK_TTL = 1e9


class Transport:
    """The `Link` of a run on Flower. Without an `engine`, its nodes are real sites."""

    def __init__(self, grid: Grid, engine: "Engine | None") -> None:
        self.grid, self.engine, self.simulated = grid, engine, engine is not None
        self._open: list[tuple[Message, Task]] = []
        self._names: dict[int, str] = {}
        self._turn = count()
        self._silences = Counter[int]()
        self._pings: dict[str, int] = {}  # by message, the hanging node that has yet to answer

    def nodes(self) -> dict[int, str]:
        """A site that hangs counts as away until it answers, or each round would wait for it."""
        if self.engine:
            return dict.fromkeys(self._simulated_nodes, "")
        for reply in self.grid.pull_messages(list(self._pings)) if self._pings else []:
            self._pings.pop(reply.metadata.reply_to_message_id, None)
        hanging = set(self._pings.values())
        self._names = {each.node_id: each.name for each in self.grid.get_nodes()}
        return {node: name for node, name in self._names.items() if node not in hanging}

    def workers(self) -> int:
        return self.engine.workers() if self.engine else len(self.nodes())

    def play(self, round_: Round) -> Tensors:
        """It stands in for `Strategy.start`, which holds every reply in memory and can't resume."""
        strategy = FedQuadStrategy(clients=_RunClients(round_, self))
        arrays, config = encode_arrays(round_.common), encode_config(round_.cfg, round_.timeout)
        messages = strategy.configure_train(round_.round, arrays, config, self.grid)
        mean, _ = strategy.aggregate_train(round_.round, self.deliver(messages, round_.timeout))
        return decode_arrays(mean) if mean else {}

    def address(self, task: Task, content: RecordDict) -> Message:
        """A task for no node in particular goes to the simulated nodes in turn."""
        node = task.node or self._simulated_nodes[next(self._turn) % len(self._simulated_nodes)]
        kind = {"train": MessageType.TRAIN, "score": MessageType.EVALUATE}.get(task.kind)
        message = Message(
            content, node, kind or MessageType.QUERY, ttl=TASK_TTL, group_id=str(task.round)
        )
        task.tensors = {}  # only the message needs them now
        self._open.append((message, task))
        return message

    def deliver(self, messages: Iterable[Message], timeout: float | None) -> Iterator[Message]:
        """Replies until all are in or the time is up. A simulation keeps only as many messages
        in flight as its workers can use, so memory doesn't grow with the round."""
        began = noticed = time.monotonic()
        deadline = began + (timeout or math.inf)
        waiting, pending = iter(messages), dict[str, int]()  # by message, the node
        while True:  # one last look when the time is up: a slow upload may have held us
            late = time.monotonic() >= deadline
            if not late:
                pending |= self._push(waiting, len(pending))
            if not pending:
                return
            seen, looked = self.engine.replies if self.engine else 0, time.monotonic()
            replies = list(self.grid.pull_messages(list(pending)))
            for reply in replies:
                # An error reply may come from the SuperLink, so the sender says nothing.
                if reply.metadata.reply_to_message_id in pending:
                    del pending[reply.metadata.reply_to_message_id]
                    yield reply
            if replies:
                continue
            if late:
                return
            if self.engine:
                self.engine.wait_for_reply(seen)
                continue
            time.sleep(max(0, looked + POLL_SECONDS - time.monotonic()))
            if time.monotonic() > noticed + NOTICE_SECONDS:
                noticed = time.monotonic()
                names = sorted(self._names.get(node) or f"node {node}" for node in pending.values())
                log.info("waiting for %s, for %.0f s so far", some(names), noticed - began)

    def _push(self, waiting: Iterator[Message], in_flight: int) -> dict[str, int]:
        """The node of each message that it pushed. Real sites' go together, as one model does."""
        if not self.engine:
            together = list(waiting)
            ids = self.grid.push_messages(together) if together else []
            return {
                id_: m.metadata.dst_node_id for id_, m in zip(ids, together, strict=False) if id_
            }
        pushed: dict[str, int] = {}
        for message in islice(waiting, self.engine.capacity() - in_flight):
            ids = filter(None, self.grid.push_messages([message]))
            pushed |= dict.fromkeys(ids, message.metadata.dst_node_id)
            self.engine.dispatch(message.metadata.dst_node_id)
        return pushed

    def exchange(
        self, tasks: Iterable[Task], timeout: float | None
    ) -> Iterator[tuple[Task, Reply]]:
        """The caller may start another exchange on a reply, so each has its own open tasks."""
        packer = Packer()

        def message(task: Task) -> Message:
            content = encode_task(task, task.cfg, packer=packer)
            content["config"] = encode_config(task.cfg, timeout)
            return self.address(task, content)

        outer, self._open = self._open, []
        try:
            yield from self.match(self.deliver(map(message, tasks), timeout))
        finally:
            self._open = outer

    def match(self, replies: Iterable[Message]) -> Iterator[tuple[Task, Reply]]:
        """Each reply with its task, and then the tasks that got none."""
        for reply in replies:
            ids = [message.metadata.message_id for message, _ in self._open]
            message, task = self._open.pop(ids.index(reply.metadata.reply_to_message_id))
            if reply.has_error() and reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE:
                yield task, self._unanswered(message, "it was restarted or cut off during the task")
                continue
            del self._silences[message.metadata.dst_node_id]
            yield task, _failure(reply) if reply.has_error() else _emptied(reply)
        while self._open:
            message, task = self._open.pop()
            yield task, self._unanswered(message, "no answer in time")

    def _unanswered(self, message: Message, reason: str) -> Reply:
        node = message.metadata.dst_node_id
        self._silences[node] += 1
        if not self.engine and self._silences[node] >= SILENCES:
            ping = Message(RecordDict(), node, MessageType.QUERY, ttl=PING_SECONDS)
            self._pings |= dict.fromkeys(filter(None, self.grid.push_messages([ping])), node)
        return Reply(error=reason)

    @cached_property
    def _simulated_nodes(self) -> list[int]:
        assert self.engine
        self.engine.capacity()  # the nodes have all registered once the workers exist
        return sorted(self.grid.get_node_ids())


class _RunClients:
    """A run's round as the Strategy's `Clients`. A message may be for many virtual clients."""

    def __init__(self, round_: Round, transport: Transport) -> None:
        self.round, self.transport = round_, transport

    def messages(self, content: RecordDict) -> Iterator[Message]:
        for task in self.round.plan():
            own = encode_task(task, self.round.cfg, self.round.common)
            yield self.transport.address(task, RecordDict({**content, **own}))

    def aggregate(self, replies: Iterable[Message]) -> Aggregate:
        for task, reply in self.transport.match(replies):
            self.round.fold(task, reply)
        return encode_arrays(self.round.finish()), None  # the run writes its own line of metrics


def _emptied(message: Message) -> Reply:
    """The loops that hand a message on would hold its arrays while the next one arrives."""
    content, message.content = message.content, RecordDict()
    return decode_reply(content)


def _failure(reply: Message) -> Reply:
    if reply.error.code == ErrorCode.NODE_UNAVAILABLE:
        return Reply(error="its SuperNode has gone offline")
    # Flower's simulation wraps an error's text in its class.
    reason = re.sub(r"(?s)^<class '[\w.]+FedQuadError'>:<'(.*)'>$", r"\1", str(reply.error.reason))
    return Reply(error=printable(reason[-300:]))
