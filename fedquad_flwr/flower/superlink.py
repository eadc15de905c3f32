"""The SuperLink of `fedquad server start`: Flower's own, with a shorter way for messages.

A message and its reply take about forty requests, and Flower's web framework spends several
milliseconds on each. `_Shortcut` takes those requests straight to Flower's own authentication and
handlers. It also holds a poll until there is something to answer, so that nobody sleeps between
polls, and it notices the messages that a site has lost.

All that the SuperLink needs of Flower's internals is in this module, and `private_names` lists it.
"""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import uvicorn
from flwr.supercore.constant import TASK_TOKEN_HEADER
from flwr.supercore.dependencies.task import authenticate_task
from flwr.supercore.error.http import http_error_translator
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.superlink.servicer.runtime import runtime_handlers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedquad_flwr.allocator import keep_freed_memory
from fedquad_flwr.flower.private_names import USED_BY_THE_SUPERLINK, check_private_names

HOLD_SITE_SECONDS = 2.0
HOLD_SERVERAPP_SECONDS = 0.25  # short, since it keeps a run's time limits between its polls
# A node counts as offline after twice this without a heartbeat. One is sent every 23 s, and retried
# every 20 s, so that an outage of a minute costs no site its place.
HEARTBEAT_SECONDS = 55.0
KEEP_ALIVE_SECONDS = 75  # longer than nginx keeps an idle connection
MOST_UNCLAIMED = 3  # of a site's replies. A run has no use for one that came too late
_REPLIES = "replies"  # what a ServerApp waits for. A site waits for its node id, or an object's id


def run_superlink(argv: list[str], wrap: Callable[[ASGIApp], ASGIApp] = lambda app: app) -> None:
    """`argv` is that of `flower-superlink`, without a database. `wrap` may guard the web app."""
    check_private_names(USED_BY_THE_SUPERLINK)
    keep_freed_memory()
    with patch.object(sys, "argv", ["flower-superlink", *argv]):
        config = _parse_superlink_lifespan_config()
    os.environ.setdefault("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", "0.5")  # until a run is started
    # For `keep_all_freed_memory` in a ServerApp, in which Flower has started threads by then.
    os.environ.setdefault("MALLOC_ARENA_MAX", "1")
    logging.getLogger("flwr").setLevel(logging.WARNING)  # it has a line for each reply
    uvicorn.run(
        wrap(_Shortcut(create_app(config, SuperLinkLifespan))),
        host=config.host,
        port=config.port,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(HOLD_SITE_SECONDS) + 1,
    )


class _Shortcut:
    """Serves the requests that carry messages, and passes all others on to Flower's `app`.

    Its handlers run on the event loop, so nothing that they see changes between two `await`s.
    """

    def __init__(self, app: Any) -> None:
        self.app, self.state = app, app.state.linkstate_factory.state()
        self.objects = self.state.object_store
        self._events = WeakValueDictionary[Hashable, asyncio.Event]()
        self._latest_poll: dict[int, Any] = {}  # by node
        self._routes: dict[str, Callable[..., Awaitable[Any]]] = {
            "/v1/fleet/activate-node": self._activate,
            "/v1/fleet/send-node-heartbeat": self._heartbeat,
            "/v1/fleet/pull-messages": self._site_pulls_message,
            "/v1/fleet/pull-object": self._site_pulls_object,
            "/v1/fleet/confirm-message-received": self._site_confirms,
            "/v1/fleet/push-messages": self._site_pushes_reply,
            "/v1/fleet/push-object": self._site_pushes_object,
            "/v1/runtime/push-messages": self._app_pushes_messages,
            "/v1/runtime/push-object": self._app_pushes_object,
            "/v1/runtime/pull-messages": self._app_pulls_reply,
            "/v1/runtime/pull-object": self._as_it_is(runtime_handlers.pull_object),
            "/v1/runtime/get-nodes": self._as_it_is(runtime_handlers.get_nodes),
            "/v1/runtime/confirm-message-received": self._as_it_is(
                runtime_handlers.confirm_message_received
            ),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in self._routes:
            return await self.app(scope, receive, send)
        request = Request({**scope, "app": self.app}, receive)
        response = await http_error_translator(request, self._serve)
        return await response(scope, receive, send)

    async def _serve(self, request: Request) -> Response:
        path = request.scope["path"]
        asked = PROTOBUF_REQUEST_TYPES["POST", path].FromString(await request.body())
        if path.startswith("/v1/fleet/"):
            request.state.protobuf_request = asked
            authenticate_node(request)
            answer = await self._routes[path](asked)
        else:
            task = authenticate_task(request, request.headers.get(TASK_TOKEN_HEADER), self.state)
            answer = await self._routes[path](asked, task)
        return Response(answer.SerializeToString(), media_type="application/protobuf")

    # What sites ask

    async def _activate(self, asked: Any) -> Any:
        """A site that was killed takes its own place at once, and needn't wait to be missed."""
        if node := self.state.get_node_id_by_public_key(asked.public_key):
            self.state.deactivate_node(node)
        asked.heartbeat_interval = HEARTBEAT_SECONDS
        return fleet_handlers.activate_node(asked, self.state)

    async def _heartbeat(self, asked: Any) -> Any:
        asked.heartbeat_interval = HEARTBEAT_SECONDS
        return fleet_handlers.send_node_heartbeat(asked, self.state)

    async def _site_pulls_message(self, asked: Any) -> Any:
        node = asked.node.node_id
        self._latest_poll[node] = asked
        self._take_back(node)
        answer = fleet_handlers.pull_messages(asked, self.state, self.objects)
        if not answer.messages_list:
            await self._wait_for(node, HOLD_SITE_SECONDS)
            if self._latest_poll[node] is asked:  # else the site has left this connection
                answer = fleet_handlers.pull_messages(asked, self.state, self.objects)
        return answer

    def _take_back(self, node: int) -> None:
        """A SuperNode polls only with empty hands. So what it has not answered by now is lost.

        A message that it never fetched whole is delivered again. Any other is deleted, which tells
        the ServerApp at once. So are old replies that nobody has fetched, which fill memory.
        """
        answered = []
        for id_, message in list(self.state.message_ins_store.items()):
            sent = message.metadata
            if sent.dst_node_id != node or not sent.delivered_at:
                continue
            if self._is_answered(id_):
                answered.append(id_)
            elif id_ in self.objects and not self._reply_to(id_):
                sent.delivered_at = ""
            else:
                self._delete(id_)
        for id_ in answered[:-MOST_UNCLAIMED]:
            self._delete(id_)

    def _delete(self, id_: str) -> None:
        self.objects.delete(self._reply_to(id_))
        self.state.delete_messages({id_})
        self._wake(_REPLIES)

    async def _site_pulls_object(self, asked: Any) -> Any:
        if self.objects.get(asked.object_id) == b"":  # the ServerApp has yet to push it
            await self._wait_for(asked.object_id, HOLD_SITE_SECONDS)
        return fleet_handlers.pull_object(asked, self.state)

    async def _site_confirms(self, asked: Any) -> Any:
        return fleet_handlers.confirm_message_received(asked, self.state, self.objects)

    async def _site_pushes_reply(self, asked: Any) -> Any:
        return fleet_handlers.push_messages(asked, self.state)

    async def _site_pushes_object(self, asked: Any) -> Any:
        answer = fleet_handlers.push_object(asked, self.state)
        # A site that missed the answer to its first try would otherwise give up the whole reply.
        answer.stored = bool(self.objects.get(asked.object_id))
        self._wake(_REPLIES)
        return answer

    # What the ServerApp asks

    async def _app_pushes_messages(self, asked: Any, task: Any) -> Any:
        answer = runtime_handlers.push_messages(asked, self.state, task)
        for message in asked.messages_list:
            self._wake(message.metadata.dst_node_id)
        return answer

    async def _app_pushes_object(self, asked: Any, task: Any) -> Any:
        answer = runtime_handlers.push_object(asked, self.state, task)
        self._wake(asked.object_id)
        return answer

    async def _app_pulls_reply(self, asked: Any, task: Any) -> Any:
        """One whole reply: the ServerApp then holds no more in memory, and waits for no upload."""
        end = time.monotonic() + HOLD_SERVERAPP_SECONDS
        while not (id_ := next(filter(self._is_settled, asked.message_ids), None)):
            if not await self._wait_for(_REPLIES, end - time.monotonic()):
                break
        if id_ and not self._is_answered(id_):  # Flower would keep both until the run ends
            self.objects.delete(id_)
            self.objects.delete(self._reply_to(id_))
        asked.message_ids[:] = [id_] if id_ else []
        return runtime_handlers.pull_messages(asked, self.state, task)

    def _as_it_is(self, handler: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        async def route(asked: Any, task: Any) -> Any:
            return handler(asked, self.state, task)

        return route

    def _is_settled(self, id_: str) -> bool:
        """Whether a message is answered, or lost, or for a node that has gone offline."""
        message = self.state.message_ins_store.get(id_)
        if message is None or self._is_answered(id_):
            return True
        return self.state.nodes[message.metadata.dst_node_id].online_until < time.time()

    def _is_answered(self, id_: str) -> bool:
        if not self.objects.get(reply := self._reply_to(id_)):
            return False
        parts = iterate_object_tree(self.objects.get_object_tree(reply))
        return all(self.objects.get(part.object_id) for part in parts)

    def _reply_to(self, id_: str) -> str | None:
        return self.state.message_ins_id_to_message_res_id.get(id_)

    async def _wait_for(self, key: Hashable, seconds: float) -> bool:
        """Returns whether `_wake` was called with the key in time."""
        event = self._events.setdefault(key, asyncio.Event())
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
        return event.is_set()

    def _wake(self, key: Hashable) -> None:
        if event := self._events.pop(key, None):
            event.set()
