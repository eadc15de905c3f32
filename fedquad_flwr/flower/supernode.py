"""The process of `fedquad site start`: Flower's SuperNode, with our executor inside it.

Under `isolation="process"` a SuperNode starts no app. It leaves each message in its state, and
sends the reply that appears there. Here that state is `_Inbox`, which hands the message to the
installed FedQuad. So the server's bundle is never fetched, and no port is opened.

All that a site needs of Flower's internals is in this module, and `private_names` lists it.
"""

import argparse
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, cast
from unittest.mock import patch

import httpx
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Error, Message, RecordDict
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.run import RunNotRunningException
from flwr.supernode import fleet_http_connection, start_client_internal

from fedquad_flwr.allocator import keep_all_freed_memory
from fedquad_flwr.deployment.site_log import settings_for_request
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.flower.executor import Executor, site_class
from fedquad_flwr.flower.private_names import USED_AT_A_SITE, check_private_names
from fedquad_flwr.hardware import keep_to_quota
from fedquad_flwr.terminal import log_to

log = logging.getLogger("fedquad_flwr.flower.supernode")  # `__name__` is "__main__"

POLL_SECONDS = 1.0  # the least from one empty poll to the next. Our SuperLink holds each for longer
RETRY_SECONDS = 1.0
WATCH_SECONDS = 1.0  # between the questions, during a task, whether its run still goes on
IDLE_SECONDS = 300.0  # without a task, after which an ended run's memory is given back


def run_supernode(folder: Path, superlink: str, root_certificates: Path, key: Path) -> None:
    """Serves until a signal comes, or until the SuperLink no longer knows this site."""
    check_private_names(USED_AT_A_SITE)
    private_key: Any = load_ssh_private_key(key.read_bytes(), None)
    inbox = _Inbox(Executor(partial(settings_for_request, folder)))
    stores = SimpleNamespace(store=lambda: inbox.objects)
    with (
        patch.object(fleet_http_connection, "make_simple_http_retry_invoker", _Retries),
        patch.object(start_client_internal, "http_request_response", inbox.connection),
    ):
        start_client_internal.start_client_internal(
            state_factory=cast(
                Any, SimpleNamespace(state=lambda: inbox, objectstore_factory=stores)
            ),
            server_address=superlink,
            node_config={},
            root_certificates=root_certificates.read_bytes(),
            authentication_keys=(private_key, private_key.public_key()),
            isolation="process",
        )


class _Inbox:
    """As much of Flower's `NodeState` as the SuperNode's loop uses. It holds one message."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.objects = InMemoryObjectStore(verify=False)  # hashes prove nothing that TLS doesn't
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(site_class)  # PyTorch loads while the site connects
        self._seconds = 0.0
        self._run: int | None = None  # of the latest message

    @contextmanager
    def connection(self, *arguments: Any) -> Iterator[tuple[Any, ...]]:
        """Flower's own, but `receive` waits for a message: after none, the loop would sleep 3 s."""
        with fleet_http_connection.http_request_response(*arguments) as connection:
            node, receive, send, self._ask_for_run, *others = connection
            yield node, partial(self._next, receive), send, self._ask_for_run, *others

    def _next(self, receive: Callable[[], Any]) -> Any:
        self.objects.clear()  # of what a stopped run has left
        idle_at = time.monotonic() + IDLE_SECONDS
        while True:
            again_at = time.monotonic() + POLL_SECONDS
            if received := receive():
                return received
            if time.monotonic() > idle_at and self._run_has_ended():
                _start_afresh("its images and model leave the memory")
            time.sleep(max(0, again_at - time.monotonic()))

    def _run_has_ended(self) -> bool:
        try:
            if self._run is not None:
                self._ask_for_run(self._run)
        except RunNotRunningException:
            return True
        return False

    def set_node_id(self, node_id: int) -> None:
        log.info("Connected to the server, with SuperNode ID %d", node_id)

    def get_run(self, run_id: int) -> SimpleNamespace:
        """The loop fetches and opens the bundle of a run that it doesn't know. It knows all."""
        return SimpleNamespace(primary_task_type=None, fab_hash=None)

    def create_task(self, **_: object) -> int:
        return 1

    def store_message(self, message: Message) -> None:
        """Only its metadata. The content is in `objects`."""
        self._message, self._run = message, message.metadata.run_id

    def get_messages_legacy(self, is_reply: bool) -> list[Message]:
        """The loop asks for the reply, so now is the time to make it."""
        began, work = time.monotonic(), self._thread.submit(self._reply, self._message)
        while not wait([work], WATCH_SECONDS).done:
            if self._run_has_ended() and not work.done():
                _start_afresh("the work on it is dropped")
        self._seconds = time.monotonic() - began
        return [work.result()]

    def _reply(self, head: Message) -> Message:
        id_ = head.metadata.message_id
        try:
            head.content = pull_and_inflate_object_from_tree(
                self.objects.get_object_tree(id_),
                cast(Any, self.objects.get),
                self.objects.delete,
                return_type=Message,
            ).content
        except Exception:  # a server can send any bytes
            reply = Message(Error(0, "the message is malformed"), reply_to=head)
        else:
            reply = self.executor.answer(head)
            head.content = RecordDict()
        start_client_internal._insert_message(reply, cast(Any, self), self.objects)
        if reply.has_content():
            reply.content = RecordDict()  # it is sent from `objects`
        return reply

    def get_message_processing_duration(self, message_id: str) -> float:
        return self._seconds

    def delete_messages(self, message_ids: list[str]) -> None:
        del self._message

    def finish_task(self, *_: object, **__: object) -> None:
        """No record of tasks is kept, since it would grow for ever."""


class _Retries:
    """In place of Flower's, which give up on any error that mentions TLS, and pause for 20 s."""

    def invoke(self, call: Callable[[Any], Any], request: Any) -> Any:
        failed_at = None
        while True:
            try:
                response = call(request)
            except (httpx.TransportError, httpx.HTTPStatusError) as error:
                if isinstance(error, httpx.HTTPStatusError):
                    if error.response.status_code == httpx.codes.FORBIDDEN:
                        raise RunNotRunningException from None
                    if error.response.status_code not in (502, 503, 504):  # nginx's, on its own
                        raise
                if not failed_at:
                    failed_at = time.monotonic()
                    log.warning(
                        "The server is out of reach, so it is tried again: %s", describe(error)
                    )
                time.sleep(RETRY_SECONDS)
                continue
            if failed_at:
                log.info("The server is back after %.0f s", time.monotonic() - failed_at)
            return response


def _start_afresh(outcome: str) -> NoReturn:
    """Nothing less stops a thread, or frees a GPU. The SuperLink keeps the site's place."""
    log.info("The run has ended, so %s", outcome)
    os.execv(sys.executable, sys.orig_argv)


def _end_with_thread(failure: threading.ExceptHookArgs) -> NoReturn:
    """Without its heartbeat, for one, a site would stay alive and never be asked again."""
    log.error("A thread has failed", exc_info=failure.exc_value)
    os._exit(1)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--superlink", required=True, metavar="HOST:PORT")
    parser.add_argument("--root-certificates", required=True, type=Path)
    parser.add_argument("--key", required=True, type=Path)
    arguments, flower, code = parser.parse_args(), logging.getLogger("flwr"), 1
    keep_to_quota()
    keep_all_freed_memory()
    flower.setLevel(logging.WARNING)  # it has six lines for each message, with the server's text
    flower.handlers = [logging.StreamHandler()]  # its own writes colour codes into a journal
    log_to(*flower.handlers)
    threading.excepthook = _end_with_thread
    try:
        run_supernode(**vars(arguments))
    except SystemExit as stop:  # Flower's answer to a signal, once the node is deactivated
        code = int(bool(stop.code))
    except Exception as error:
        expected = isinstance(error, FedQuadError | OSError)
        log.error("%s", describe(error), exc_info=not expected)
    os._exit(code)  # without waiting for a task. Every write of a site's is atomic


if __name__ == "__main__":
    main()
