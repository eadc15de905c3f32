"""A round's time limit, on a made-up clock, with Flower's own rule for what has expired."""

import time
from types import SimpleNamespace

import pytest
from flwr.app import Message
from flwr.server.superlink.linkstate.utils import verify_message_ids
from flwr.supercore.task_identity import TaskIdentity

from fedquad_flwr.config.compose import compose
from fedquad_flwr.flower import client, executor, transport
from fedquad_flwr.flower.records import encode_reply
from fedquad_flwr.queries.messages import Reply, Task

TIMEOUT = 60


class SlowGrid:
    """Each site begins its reply after so many seconds, and its upload takes so many more.

    As with Flower's HTTP grid, a pull returns only when the uploads that have begun are complete.
    """

    def __init__(self, sites):
        self.sites, self.sent, self.now, self.start = sites, {}, 0.0, time.time()

    def sleep(self, seconds):
        self.now += seconds

    def push_messages(self, messages):
        for message in messages:
            id_ = message.metadata.__dict__["_message_id"] = str(message.metadata.dst_node_id)
            self.sent[id_] = message
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        alive, asked_at = set(ids), self.now
        replies = list(verify_message_ids(alive, self.sent, 1, self.start + asked_at).values())
        for id_ in alive:
            begins, upload = self.sites[int(id_)]
            if begins <= asked_at:
                self.now = max(self.now, begins + upload)
                replies.append(Message(encode_reply(Reply()), reply_to=self.sent[id_]))
        return replies


@pytest.fixture
def ask(monkeypatch):
    """Returns the grid, and each site's error."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)

    def run(sites, timeout=TIMEOUT):
        grid, cfg = SlowGrid(sites), compose([])
        clock = SimpleNamespace(
            monotonic=lambda: grid.now, time=lambda: grid.start + grid.now, sleep=grid.sleep
        )
        monkeypatch.setattr(transport, "time", clock)
        monkeypatch.setattr(executor, "time", clock)
        tasks = [Task("train", cfg, node=node) for node in sites]
        answers = transport.Transport(grid, None).exchange(tasks, timeout)
        return grid, {task.node: reply.error for task, reply in answers}

    return run


@pytest.mark.parametrize("upload", [2 * TIMEOUT, 7200, 10**6])
def test_replies_that_came_in_time_count_behind_a_slow_upload(ask, upload):
    _, errors = ask({11: (5, upload), 12: (20, 1), 13: (59, 0), 14: (10**8, 0)})
    assert errors == {11: None, 12: None, 13: None, 14: "no answer in time"}


def test_a_site_that_wakes_late_skips_the_task(ask, tmp_path):
    grid, errors = ask({11: (10**8, 0)})
    assert errors == {11: "no answer in time"} and grid.now < TIMEOUT + 1
    grid.sleep(1)
    config = {"data-path": "images", "output": str(tmp_path)}
    answer = client.serve(grid.sent["11"], SimpleNamespace(node_config=config))
    assert "time is up" in answer.error.reason


def test_a_long_wait_says_each_minute_whom_it_is_for(ask, said):
    ask({11: (5, 0), 12: (150, 0)}, timeout=3600)
    assert len(said.messages) == 2
    assert all("node 12" in line and "node 11" not in line for line in said.messages)


def test_our_own_error_is_told_without_flowers_wrapping():
    wrapped = "<class 'fedquad_flwr.errors.FedQuadError'>:<'its Ray worker died 3 times'>"
    reply = SimpleNamespace(error=SimpleNamespace(code=0, reason=wrapped))
    assert transport._failure(reply).error == "its Ray worker died 3 times"
