"""The ClientApp: hands each message to this process's worker."""

import os
import sys
import threading
from functools import cache, partial
from typing import TYPE_CHECKING

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedquad_flwr.deployment.node_config import read_node_config
from fedquad_flwr.flower.executor import Executor
from fedquad_flwr.flower.logs import log_through_flower, log_through_ray
from fedquad_flwr.flower.private_names import check_private_names, simulating
from fedquad_flwr.hardware import keep_to_quota

if TYPE_CHECKING:
    from fedquad_flwr.simulation.worker import SimulatedWorker

_ONE_WORKER = threading.Lock()


def build_client_app() -> ClientApp:
    keep_to_quota()
    if simulating():  # about to start the runtime
        # Ray prints its workers' logs. It would colour them, and merge their progress lines.
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        check_private_names()
        from fedquad_flwr.flower.engine import install

        install()
    app = ClientApp()
    for register in (app.train(), app.evaluate(), app.query()):
        register(serve)
    return app


def serve(message: Message, context: Context) -> Message:
    """Nothing that the server sends decides whether this is a real site."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
        with _ONE_WORKER:
            worker = _virtual_worker(cores)
        from fedquad_flwr.flower.records import decode_task, encode_reply

        return Message(encode_reply(worker.handle(decode_task(message.content))), reply_to=message)
    log_through_flower()
    return Executor(partial(read_node_config, context.node_config)).answer(message)


@cache
def _virtual_worker(cores: int) -> "SimulatedWorker":
    from fedquad_flwr.simulation.worker import SimulatedWorker

    log_through_ray()
    return SimulatedWorker(cores)
