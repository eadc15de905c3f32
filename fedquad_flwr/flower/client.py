"""The ClientApp: hands each message to this process's worker."""

import sys
import threading
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.logs import log_through_flower

if TYPE_CHECKING:
    from fedquad_flwr.federation.worker import Worker

_ONE_WORKER = threading.Lock()


def build_client_app() -> ClientApp:
    if "flwr.simulation.run_simulation" in sys.modules:  # about to start the runtime
        from fedquad_flwr.flower.engine import install

        install()
    app = ClientApp()
    for register in (app.train(), app.evaluate(), app.query()):
        register(serve)
    return app


def serve(message: Message, context: Context) -> Message:
    from fedquad_flwr.federation.messages import Reply
    from fedquad_flwr.flower.codec import decode_task, encode_reply

    try:
        reply = _worker(context.node_config).handle(decode_task(message.content))
    except FedQuadError as error:
        reply = Reply(error=str(error))
    return Message(encode_reply(reply), reply_to=message)


def _worker(node_config: dict[str, Any]) -> "Worker":
    """Nothing that the server sends decides whether this is a real site."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        with _ONE_WORKER:
            return _virtual_worker(
                int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
            )
    if not node_config.get("data-path"):
        raise FedQuadError("its SuperNode needs --node-config \"data-path='DIR'\"")
    from fedquad_flwr.federation.site import SiteSettings, SiteWorker
    from fedquad_flwr.runs.delivery import deliver

    log_through_flower()
    settings = SiteSettings(
        Path(node_config["data-path"]).expanduser().resolve(),
        Path(node_config.get("output", "outputs")).expanduser().resolve(),
        node_config.get("site-name"),
        node_config.get("threads"),
        node_config.get("min-class-count", 0),
    )
    return SiteWorker(settings, deliver)


@cache
def _virtual_worker(cores: int) -> "Worker":
    from fedquad_flwr.federation.worker import Worker

    return Worker(cores)
