"""Carries tasks over a Flower grid, and hands back each reply as it comes."""

import math
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count, islice
from typing import TYPE_CHECKING

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.flower.codec import decode_reply, encode_task

if TYPE_CHECKING:
    from fedquad_flwr.flower.engine import Engine

POLL_SECONDS = 0.2  # at a real SuperLink; a simulation says when a reply is there


class Courier:
    def __init__(self, grid: Grid, engine: "Engine | None") -> None:
        self.grid, self.engine = grid, engine
        self._open: list[tuple[Message, Task]] = []
        self._turn = count()

    def nodes(self) -> dict[int, str]:
        if self.engine:
            return dict.fromkeys(self._simulated_nodes, "")
        return {node.node_id: node.name for node in self.grid.get_nodes()}

    def address(self, task: Task, timeout: float | None) -> Message:
        """A task for no node in particular goes to the simulated nodes in turn."""
        node = task.node or self._simulated_nodes[next(self._turn) % len(self._simulated_nodes)]
        kind = {"train": MessageType.TRAIN, "score": MessageType.EVALUATE}.get(task.kind)
        message = Message(
            encode_task(task),
            node,
            kind or MessageType.QUERY,
            ttl=timeout or 1e9,
            group_id=str(task.round),
        )
        task.tensors = {}  # only the message needs them now
        self._open.append((message, task))
        return message

    def deliver(self, messages: Iterable[Message], timeout: float | None) -> Iterator[Message]:
        """Replies until all are in or the time is up. A simulation keeps only as many messages
        in flight as its workers can use, so memory doesn't grow with the round."""
        deadline = time.monotonic() + (timeout or math.inf)
        waiting, pending = iter(messages), set[str]()
        while time.monotonic() < deadline:
            room = self.engine.capacity() - len(pending) if self.engine else None
            for message in islice(waiting, room):
                pending.update(filter(None, self.grid.push_messages([message])))
            if not pending:
                return
            seen = self.engine.replies if self.engine else 0
            replies = list(self.grid.pull_messages(list(pending)))
            for reply in replies:
                # An error reply may come from the SuperLink, so the sender says nothing.
                if reply.metadata.reply_to_message_id in pending:
                    pending.remove(reply.metadata.reply_to_message_id)
                    yield reply
            if replies:
                continue
            if self.engine:
                self.engine.wait_for_reply(seen)
            else:
                time.sleep(POLL_SECONDS)

    def match(self, replies: Iterable[Message]) -> Iterator[tuple[Task, Reply]]:
        """Each reply with its task, and then the tasks that got none."""
        for reply in replies:
            ids = [message.metadata.message_id for message, _ in self._open]
            _, task = self._open.pop(ids.index(reply.metadata.reply_to_message_id))
            yield task, _failure(reply) if reply.has_error() else decode_reply(reply.content)
        while self._open:
            yield self._open.pop()[1], Reply(error="no answer in time")

    @cached_property
    def _simulated_nodes(self) -> list[int]:
        assert self.engine
        self.engine.capacity()  # the nodes have all registered once the workers exist
        return sorted(self.grid.get_node_ids())


def _failure(reply: Message) -> Reply:
    return Reply(error=" ".join(str(reply.error.reason).split())[-300:])
