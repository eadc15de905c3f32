"""Our loop for Flower 1.42's simulation runtime, for `flwr run` and `fedquad train` alike.

Flower's own polls every node each 0.1 s, starts Ray before the app has read its settings, gives
workers no GPU unless told to, keeps at most 32 messages going, and hands them to a worker that has
died. It has no hooks for any of these, so `install` replaces the one function that does them.
"""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import Queue
from types import SimpleNamespace
from typing import Any

import ray
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api

from fedquad_flwr.errors import Interrupted
from fedquad_flwr.flower.actors import ActorPool, Needs
from fedquad_flwr.flower.cluster import start_ray


class Engine:
    """What the ServerApp's thread and the runtime's threads share during one simulation."""

    state: Any  # the messages and replies of the in-memory SuperLink

    def __init__(self) -> None:
        self.needs: Future[Needs] = Future()
        self.started: Future[ActorPool] = Future()
        self.stopped = threading.Event()
        self.inbox: Queue[Message] = Queue()
        self.replies = 0
        self._replied = threading.Condition()

    def pool(self) -> ActorPool:
        while not wait([self.started], 0.1).done:
            self._check_running()
        return self.started.result()

    def workers(self) -> int:
        return len(self.pool().resources)

    def capacity(self) -> int:
        """The messages that the workers can take at once."""
        self._check_running()
        return self.workers() * self.pool().depth

    def dispatch(self, node: int) -> None:
        """Hand the workers the message that was just pushed for this node."""
        for message in self.state.get_message_ins(node_id=node, limit=1):
            self.inbox.put(message)

    def store_reply(self, reply: Message) -> None:
        self.state.store_message_res(reply)
        with self._replied:
            self.replies += 1
            self._replied.notify_all()

    def wait_for_reply(self, seen: int) -> None:
        """Until `replies` has moved on from `seen`, or for a moment."""
        with self._replied:
            self._replied.wait_for(lambda: self.replies != seen, 0.2)

    def _check_running(self) -> None:
        if self.stopped.is_set() and not (self.started.done() and self.started.exception()):
            raise Interrupted


current = Engine()


def install() -> None:
    vce_api.run_api = _run_api


def _run_api(
    app_fn: Callable[[], ClientApp],
    backend_fn: Any,
    nodes_mapping: Any,
    state_factory: Any,
    node_info_stores: Any,
    f_stop: threading.Event,
    metrics: Any,
) -> None:
    global current
    engine, pool = current, None
    try:
        while not wait([engine.needs], 0.05).done:
            if f_stop.is_set():  # the settings were refused: Ray never starts
                return
        try:
            engine.state, pool = state_factory.state(), _start_pool(engine, backend_fn)
            backend = SimpleNamespace(process_message=partial(pool.run, app_fn()))
            outbox = SimpleNamespace(put=engine.store_reply)
            arguments = (engine.inbox, outbox, node_info_stores, backend, f_stop, metrics)
            for _ in range(len(pool.resources) * pool.depth):  # a thread for each message under way
                threading.Thread(target=vce_api.worker, args=arguments).start()
            engine.started.set_result(pool)
        except Exception as error:
            engine.started.set_exception(error)  # the ServerApp reports it
        f_stop.wait()
    finally:
        f_stop.set()
        engine.stopped.set()
        current = Engine()
        if pool:
            pool.close()
            ray.shutdown()


def _start_pool(engine: Engine, backend_fn: Any) -> ActorPool:
    """`backend_fn` would build Flower's own pool. It holds the federation's settings for one."""
    config = inspect.getclosurevars(backend_fn).nonlocals["backend_config"]
    needs = engine.needs.result()
    start_ray(needs.address, config["init_args"])
    return ActorPool(needs, {"num_cpus": 2} | config["client_resources"])
