"""The SuperLink's shorter way for messages, as Flower's own clients see it over HTTP."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest
import uvicorn
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.superlink.main import create_app
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.fleet_http_connection import http_request_response
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedquad_flwr.flower import superlink

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Link:
    """A SuperLink in a thread, with a run under way."""

    def __init__(self, listener):
        self.shortcut = superlink._Shortcut(create_app())
        self.state, self.address = self.shortcut.state, f"127.0.0.1:{listener.getsockname()[1]}"
        self.run = self.state.create_run(
            "a/b", "1", "", {}, NOOP_FEDERATION_ID, None, "", TaskType.SERVER_APP
        )
        [run] = self.state.get_run_info(run_ids=[self.run])
        token = self.state.claim_task(run.primary_task_id)
        self.state.activate_task(run.primary_task_id)
        self.grid = HttpGrid(self.address, insecure=True, token=token)
        self.grid.set_run(run)
        self.server = uvicorn.Server(uvicorn.Config(self.shortcut, log_config=None))
        self.thread = threading.Thread(target=self.server.run, args=([listener],))
        self.thread.start()

    def send(self, site, value=1.0):
        content = RecordDict({"arrays": ArrayRecord({"w": Array(np.full(3, value))})})
        [id_] = self.grid.push_messages([Message(content, site.node, "train")])
        return id_


class Site:
    """The steps of a SuperNode, one at a time."""

    def __init__(self, link, keys=None):
        self.link, self.keys = link, keys or generate_key_pairs()
        if not keys:
            link.state.create_node("", "", public_key_to_bytes(self.keys[1]), 30)
        self.connection = http_request_response(link.address, True, None, self.keys)
        self.node, self.poll, self.announce, _, _, *rest = self.connection.__enter__()
        self.pull, self.push, self.confirm = (partial(each, link.run) for each in rest)

    def fetch(self):
        head, tree = self.poll()
        head.content = pull_and_inflate_object_from_tree(tree, self.pull, self.confirm).content
        return head

    def reply(self, message, leave_out=0):
        """Returns the pushes that it made or left out, as functions."""
        reply = Message(message.content, reply_to=message)
        reply.metadata.__dict__["_message_id"] = reply.object_id
        _, session = self.announce(reply, get_object_tree(reply), 0.0)
        objects = get_all_nested_objects(reply).items()
        pushes = [partial(self.push, session, id_, each.deflate()) for id_, each in objects]
        for push in pushes[leave_out:]:
            push()
        return pushes


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr(superlink, "HOLD_SITE_SECONDS", 0.01)
    monkeypatch.setattr(superlink, "HOLD_SERVERAPP_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", "*")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = Link(listener)
        for name, value in (("_task_id", 1), ("_run_id", link.run), ("_node_id", 1)):
            monkeypatch.setattr(TaskIdentity, name, value)
        link.sites = []
        yield link
        for site in link.sites:
            site.connection.__exit__(None, None, None)
        link.grid.close()
        link.server.should_exit = True
        link.thread.join()


@pytest.fixture
def connect(link):
    def new_site(keys=None):
        link.sites.append(Site(link, keys))
        return link.sites[-1]

    return new_site


def values(replies):
    return [reply.content["arrays"]["w"].numpy()[0] for reply in replies]


def until(condition):
    while not condition():
        time.sleep(0.005)


def test_replies_come_whole_and_one_at_a_time_and_leave_nothing_behind(link, connect):
    sites = [connect() for _ in range(3)]
    ids = [link.send(site, value) for value, site in enumerate(sites)]
    [rest, *_] = sites[0].reply(sites[0].fetch(), leave_out=1)
    assert link.grid.pull_messages(ids) == []
    for site in sites[1:]:
        site.reply(site.fetch())
    assert values(link.grid.pull_messages(ids)) == [1]
    assert values(link.grid.pull_messages([ids[0], ids[2]])) == [2]
    rest()
    rest()  # as after an outage that swallowed the first answer
    assert values(link.grid.pull_messages(ids[:1])) == [0]
    assert len(link.state.object_store) == link.state.num_message_ins() == 0


def test_a_held_poll_gets_the_message_and_an_abandoned_one_does_not(link, connect, monkeypatch):
    monkeypatch.setattr(superlink, "HOLD_SITE_SECONDS", 20)
    site, polls = connect(), link.shortcut._latest_poll
    with ThreadPoolExecutor(2) as threads:
        abandoned = threads.submit(site.poll)
        until(lambda: site.node in polls)
        first, held = polls[site.node], threads.submit(site.poll)
        until(lambda: polls[site.node] is not first)
        id_ = link.send(site)
        assert held.result()[0].metadata.message_id == id_ and abandoned.result() is None


def test_a_message_that_never_arrived_is_delivered_again(link, connect):
    site = connect()
    id_ = link.send(site, 7)
    site.poll()  # whose answer is lost
    site.reply(site.fetch())
    assert site.poll() is None
    assert values(link.grid.pull_messages([id_])) == [7]


def test_late_replies_do_not_pile_up(link, connect):
    slow, other = connect(), connect()
    waiting, ids, sizes = link.send(other, -1), [], []
    other.reply(other.fetch())
    for value in range(superlink.MOST_UNCLAIMED + 2):
        ids.append(link.send(slow, value))
        slow.reply(slow.fetch())
        assert slow.poll() is None
        sizes.append(len(link.state.object_store))
    assert sizes[0] < sizes[-3] == sizes[-1]
    assert values(link.grid.pull_messages(ids[-1:])) == [value]
    assert values(link.grid.pull_messages([waiting])) == [-1]


@pytest.mark.parametrize("uploading", [False, True])
def test_a_killed_site_gets_straight_back_in_and_its_message_fails(link, connect, uploading):
    site = connect()
    id_ = link.send(site)
    message = site.fetch()
    if uploading:
        site.reply(message, leave_out=1)
    again = connect(site.keys)
    assert again.node == site.node and link.grid.pull_messages([id_]) == []
    assert again.poll() is None
    [reply] = link.grid.pull_messages([id_])
    assert reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE
    assert len(link.state.object_store) == 0


@pytest.mark.parametrize("uploading", [False, True])
def test_a_site_that_leaves_fails_its_message_and_a_silent_one_has_over_a_minute(
    link, connect, uploading
):
    site = connect()
    id_ = link.send(site)
    if uploading:
        site.reply(site.fetch(), leave_out=1)
    assert link.state.nodes[site.node].online_until > time.time() + 100
    link.sites.pop().connection.__exit__(None, None, None)
    [reply] = link.grid.pull_messages([id_])
    assert reply.error.code == ErrorCode.NODE_UNAVAILABLE
    assert len(link.state.object_store) == 0


def test_no_request_passes_without_its_own_credentials(link, connect):
    site, other = connect(), connect()
    id_ = link.send(site)
    with httpx.Client(base_url=f"http://{link.address}") as unsigned:
        assert {unsigned.post(path).status_code for path in link.shortcut._routes} == {401}
    signing = [NodeAuthHttpInterceptor(*other.keys)]
    with FleetHttpClient(f"http://{link.address}", interceptors=signing) as client:
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            client.PullMessages(PullMessagesRequest(node=Node(node_id=site.node)))
        key = public_key_to_bytes(site.keys[1])
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            client.ActivateNode(ActivateNodeRequest(public_key=key, heartbeat_interval=30))
    assert site.fetch().metadata.message_id == id_
