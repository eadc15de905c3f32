"""Our adjustments to Flower 1.42's simulation runtime, for `flwr run` and `fedquad train` alike.

Flower's own polls every node each 0.1 s, starts Ray before the app has read its settings, gives
workers no GPU unless told to, keeps at most 32 messages going, and hands them to a worker that has
died. It has no hooks for any of these, so `install` replaces two of its names.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, Queue
from typing import Any

import ray
from flwr.app import Context, Message
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.fleet.vce.backend import raybackend

from fedquad_flwr.errors import Interrupted
from fedquad_flwr.flower.cluster import start_ray
from fedquad_flwr.flower.pool import Needs, Pool


class Engine:
    """What the ServerApp's thread and the runtime's threads share during one simulation."""

    def __init__(self) -> None:
        self.needs: Future[Needs] = Future()
        self.started: Future[Pool] = Future()
        self.stopped = threading.Event()
        self.addressed: Queue[int] = Queue()  # nodes that have a new message
        self.replies = 0
        self._replied = threading.Condition()

    def pool(self) -> Pool:
        while not wait([self.started], 0.1).done:
            self._check_running()
        return self.started.result()

    def workers(self) -> int:
        return len(self.pool().resources)

    def capacity(self) -> int:
        """The messages that the workers can take at once."""
        self._check_running()
        return self.workers() * self.pool().depth

    def wait_for_reply(self, seen: int) -> None:
        """Until `replies` has moved on from `seen`, or for a moment."""
        with self._replied:
            self._replied.wait_for(lambda: self.replies != seen, 0.2)

    def watch(self, state: Any) -> None:
        """Be told of each message and reply that the in-memory SuperLink stores."""
        store_message, store_reply = state.store_message_ins, state.store_message_res

        def on_message(message: Message) -> Any:
            stored = store_message(message)
            self.addressed.put(message.metadata.dst_node_id)
            return stored

        def on_reply(message: Message) -> Any:
            stored = store_reply(message)
            with self._replied:
                self.replies += 1
                self._replied.notify_all()
            return stored

        state.store_message_ins, state.store_message_res = on_message, on_reply

    def _check_running(self) -> None:
        if self.stopped.is_set() and not (self.started.done() and self.started.exception()):
            raise Interrupted


current = Engine()


def install() -> None:
    vce_api.run_api = _run_api
    raybackend.RayBackend = _Backend  # type: ignore[misc, assignment]


def _run_api(
    app_fn: Any,
    backend_fn: Any,
    nodes_mapping: Any,
    state_factory: Any,
    node_info_stores: Any,
    f_stop: threading.Event,
    metrics: Any,
) -> None:
    global current
    engine = current
    try:
        while not wait([engine.needs], 0.05).done:
            if f_stop.is_set():  # the settings were refused: Ray never starts
                return
        engine.watch(state_factory.state())
        try:
            backend = backend_fn()
        except Exception as error:
            engine.started.set_exception(error)  # the ServerApp reports it
            f_stop.wait()
            return
        try:
            backend.build(app_fn)
            _start_threads(backend, state_factory.state(), node_info_stores, f_stop, metrics)
            f_stop.wait()
        finally:
            f_stop.set()
            backend.terminate()
    finally:
        engine.stopped.set()
        current = Engine()


def _start_threads(
    backend: Any, state: Any, node_info_stores: Any, f_stop: threading.Event, metrics: Any
) -> None:
    """One for each message that the workers can take, and two that fetch and store for them."""
    messages, replies = Queue[Message](), Queue[Message]()
    carry = partial(vce_api.worker, messages, replies, node_info_stores, backend, f_stop, metrics)
    fetch = partial(_dispatch, current.addressed, state, messages, f_stop)
    store = partial(vce_api.put_message_into_state, state, replies, f_stop)
    for work in (fetch, store, *[carry] * backend.num_workers):
        threading.Thread(target=work).start()


def _dispatch(
    addressed: Queue[int], state: Any, queue: Queue[Message], f_stop: threading.Event
) -> None:
    while not f_stop.is_set():
        try:
            node = addressed.get(timeout=0.1)
        except Empty:
            continue
        for message in state.get_message_ins(node_id=node, limit=1):
            queue.put(message)


class _Backend:
    """Flower's backend interface, over our pool."""

    def __init__(self, config: dict[str, Any]) -> None:
        needs = current.needs.result()
        start_ray(needs.address, config["init_args"])
        self.pool = Pool(needs, {"num_cpus": 2} | config["client_resources"])
        self.num_workers = len(self.pool.resources) * self.pool.depth

    def build(self, app_fn: Callable[[], Any]) -> None:
        self.app_fn = app_fn
        current.started.set_result(self.pool)

    def process_message(self, message: Message, context: Context) -> tuple[Message, Context]:
        return self.pool.run(self.app_fn, message, context)

    def terminate(self) -> None:
        current.stopped.set()
        self.pool.close()
        ray.shutdown()
