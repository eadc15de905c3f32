"""A real site's answer to a message, under a stock SuperNode and under `fedquad site` alike."""

import gc
import logging
import math
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, cast

from flwr.app import Error, Message, RecordDict

from fedquad_flwr import __version__
from fedquad_flwr.collector import collector_paused
from fedquad_flwr.deployment.node_config import Refusal, SiteSettings, for_the_server
from fedquad_flwr.deployment.site_log import log_unread

if TYPE_CHECKING:
    from fedquad_flwr.deployment.site import Site
    from fedquad_flwr.queries.messages import Task

log = logging.getLogger(__name__)

# A run asks for its images or its model in a few ways while the sites agree on them. Each way
# stays in memory, so after more than these the `Site` is replaced.
MOST_WAYS = 4


class Executor:
    """Keeps one `Site`, with its images and model, for as long as the run and the settings last.

    `read_settings` is called for each task, so that an operator's edit applies at once.
    """

    def __init__(self, read_settings: Callable[[], SiteSettings]) -> None:
        self._read_settings = read_settings
        self._site: Site | None = None
        self._made_for: tuple[int, SiteSettings] | None = None
        self._ways: set[str] = set()

    def answer(self, message: Message) -> Message:
        if not message.content:  # the server only asks whether this node answers again
            return Message(RecordDict(), reply_to=message)
        try:
            return Message(self._handle(message), reply_to=message)
        except Exception as error:  # Flower would send its text, paths and all
            return Message(Error(0, for_the_server(error)), reply_to=message)

    def _handle(self, message: Message) -> RecordDict:
        settings = self._read_settings()
        try:
            task = _task_in(message.content)
        except Refusal as refusal:
            log.warning("A message is refused: %s", refusal)
            log_unread(settings.home, str(refusal))
            raise
        from fedquad_flwr.flower.records import encode_reply

        return encode_reply(self._site_for(message.metadata.run_id, settings, task).handle(task))

    def _site_for(self, run: int, settings: SiteSettings, task: "Task") -> "Site":
        self._ways.add(way := repr((task.spec, task.cfg.data)))
        if self._site and (self._made_for != (run, settings) or len(self._ways) > MOST_WAYS):
            self._site, self._ways = None, {way}
            gc.collect()  # a Site refers to itself, and two may not fit in memory
        if not self._site:
            self._site, self._made_for = site_class()(settings), (run, settings)
        return self._site


@cache
def site_class() -> "type[Site]":
    """Imports PyTorch, whose objects the collector would otherwise search again and again."""
    with collector_paused(own_process=True):
        from fedquad_flwr.deployment.site import Site
    return Site


def _task_in(content: RecordDict) -> "Task":
    """Releases that differ only in their last number exchange the same messages."""
    config = content.config_records.get("config")
    if not config or "task" not in content or not isinstance(theirs := config.get("version"), str):
        raise Refusal(
            f"it runs only its own FedQuad {__version__}, and this message is from another app "
            "or from an older FedQuad"
        )
    if theirs.split(".")[:2] != __version__.split(".")[:2]:
        raise Refusal(
            f"it has FedQuad {__version__} and the server has {theirs[:20]}: install one release"
        )
    if _overdue(content):
        raise Refusal("its clock says that the task's time is up")
    site_class()
    from fedquad_flwr.flower.records import decode_task

    try:
        return decode_task(content)
    except Exception as error:  # a server can send any bytes
        raise Refusal(f"the task is not one that its FedQuad {__version__} can read") from error


def _overdue(content: RecordDict) -> bool:
    """A site that was held up skips the tasks that the server no longer waits for."""
    return cast(float, content["config"].get("deadline", math.inf)) < time.time()
