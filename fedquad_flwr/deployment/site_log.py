"""A site's own record of every request and of all that it sent, as a line of JSON for each.

docs/site.md describes the lines. They are only ever appended.
"""

import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedquad_flwr.deployment.node_config import Refusal, SiteSettings, for_the_server
from fedquad_flwr.deployment.site_file import read_site_file

if TYPE_CHECKING:  # these load PyTorch, which a request that is refused unread doesn't need
    from fedquad_flwr.queries.messages import Reply, Task

log = logging.getLogger(__name__)

LOG_FILE = "requests.jsonl"
CANNOT_LOG = "it cannot write its log of requests, so it sends nothing"
SMALL_TENSOR = 16  # an unmasked tensor of up to this many values, such as a count, is written out
# Keys, signatures and digests. They are long, so only their size is written.
CRYPTOGRAPHIC = ("offer", "receipt", "content", "signature", "shares")
# What the server writes is cut to these numbers of characters, or it could fill the disk.
LONGEST_TEXT, LONGEST_SETTINGS = 2_000, 20_000

Line = dict[str, Any]


class SiteLog:
    def __init__(self, home: Path) -> None:
        self.home = home
        self._settings: Any = None  # as last written; a request that has the same omits them

    def around(self, answer: "Callable[[Task], Reply]", task: "Task") -> "Reply":
        """The reply that `answer` gives, once it is on the disk. No other reply may leave.

        The request is written first, so that one which kills the process has left its trace.
        """
        from fedquad_flwr.queries.messages import Reply

        about = {"run": task.details.get("run"), "query": task.kind, "round": task.round}
        about = {key: _cut(value, 200) for key, value in about.items()}
        try:
            _append(self.home, "request", about | self._asked(task))
            self._settings = task.cfg
            try:
                reply = answer(task)
            except Exception as error:
                reply = Reply(error=for_the_server(error))
            _append(self.home, "reply", about | _sent(task, reply))
        except OSError as error:
            log.error("Nothing is sent, because the log cannot be written: %s", error)
            return Reply(error=CANNOT_LOG)
        return reply

    def _asked(self, task: "Task") -> Line:
        line: Line = {"bytes": sum(tensor.nbytes for tensor in task.tensors.values())}
        if task.cfg != self._settings:
            line["settings"] = _cut(asdict(task.cfg), LONGEST_SETTINGS)
        return line


def log_unread(home: Path, reason: str) -> None:
    """Note a message that is refused before it becomes a task, such as one that comes too late."""
    about = {"run": None, "query": None, "round": None}
    _append(home, "request", about)
    _append(home, "reply", about | {"fields": [], "refused": _cut(reason, LONGEST_TEXT)})


def settings_for_request(home: Path) -> SiteSettings:
    """A request that a mistake in the site's file turns away is logged like any other."""
    try:
        return read_site_file(home)
    except Refusal as refusal:
        log.error("A request is refused: %s", refusal)
        log_unread(home, str(refusal))
        raise


def read_log(home: Path) -> Iterator[Line | None]:
    """The lines one by one, with None for a line that a crash or a full disk has left torn."""
    if not (home / LOG_FILE).exists():
        return
    with (home / LOG_FILE).open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                line = None
            yield line if isinstance(line, dict) and {"time", "event"} <= line.keys() else None


def _sent(task: "Task", reply: "Reply") -> Line:
    fields, line = list[Line](), Line()
    for name, value in reply.details.items():
        field = {"name": name, "masked": False, "bytes": len(_json(value))}
        fields.append(field if name in CRYPTOGRAPHIC else field | {"value": value})
    for name, tensor in reply.tensors.items():
        if name == "masked":  # the site has checked these terms, and masked just what they list
            terms = json.loads(task.details["sum"])
            line["sites"] = sorted(terms["offers"])
            for inner, shape in terms["fields"].items():
                size = tensor.itemsize * prod(shape)
                fields.append({"name": inner, "masked": True, "bytes": size, "shape": shape})
        else:
            field = {"name": name, "masked": False, "bytes": tensor.nbytes, "shape": tensor.shape}
            is_small = tensor.numel() <= SMALL_TENSOR
            fields.append(field | {"value": tensor.tolist()} if is_small else field)
    if reply.error:
        line["refused"] = _cut(reply.error, LONGEST_TEXT)
    elif "shares" in reply.details:
        line["opened_for"] = sorted(json.loads(task.details["receipts"]))
    return {"fields": fields} | line


def _append(home: Path, event: str, line: Line) -> None:
    """Takes the same time however long the log is."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    text = f"{_json({'time': time, 'event': event} | line)}\n".encode()
    home.mkdir(0o700, parents=True, exist_ok=True)
    with open(home / LOG_FILE, "a+b", opener=partial(os.open, mode=0o600)) as file:
        if (end := file.tell()) and os.pread(file.fileno(), 1, end - 1) != b"\n":
            text = b"\n" + text  # the last line is torn, and must not swallow this one
        file.write(text)
        file.flush()
        if event == "reply":
            os.fsync(file.fileno())


def _cut(value: Any, longest: int) -> Any:
    """The value itself, or if it is too long the start of its text."""
    text = value if isinstance(value, str) else _json(value)
    return value if len(text) <= longest else f"{text[:longest]}..."


def _json(value: Any) -> str:
    """In ASCII, so that no name can act on the terminal of someone who reads the log."""
    return json.dumps(value, separators=(",", ":"), default=repr)
