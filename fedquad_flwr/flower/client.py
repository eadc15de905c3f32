"""The ClientApp: hands each message to this process's worker."""

import gc
import math
import os
import sys
import threading
import time
from functools import cache
from typing import TYPE_CHECKING, cast

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedquad_flwr.deployment.node_config import for_the_server, read_node_config
from fedquad_flwr.flower.logs import log_through_flower, log_through_ray
from fedquad_flwr.flower.private_names import check_private_names, simulating
from fedquad_flwr.hardware import keep_to_quota

if TYPE_CHECKING:
    from fedquad_flwr.deployment.site import Site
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
        return _answer(worker, message)
    if not message.content:  # the server only asks whether this node answers again
        return Message(RecordDict(), reply_to=message)
    if _overdue(message):
        return Message(Error(0, "its clock says that the task's time is up"), reply_to=message)
    log_through_flower()
    try:
        return _answer(_site_worker(context), message)
    except Exception as error:  # Flower would send its text, paths and all
        return Message(Error(0, for_the_server(error)), reply_to=message)


def _overdue(message: Message) -> bool:
    """A site that was held up skips the tasks that the server no longer waits for."""
    config = message.content.config_records.get("config")
    return config is not None and cast(float, config.get("deadline", math.inf)) < time.time()


def _answer(worker: "Site | SimulatedWorker", message: Message) -> Message:
    from fedquad_flwr.flower.records import decode_task, encode_reply

    return Message(encode_reply(worker.handle(decode_task(message.content))), reply_to=message)


def _site_worker(context: Context) -> "Site":
    settings = read_node_config(context.node_config)
    # Every message pays for these imports, and the collector would search them again and again.
    gc.disable()
    try:
        from fedquad_flwr.deployment.site import Site
    finally:
        gc.freeze()
        gc.enable()
    return Site(settings)


@cache
def _virtual_worker(cores: int) -> "SimulatedWorker":
    from fedquad_flwr.simulation.worker import SimulatedWorker

    log_through_ray()
    return SimulatedWorker(cores)
