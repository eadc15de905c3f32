"""`fedquad server train`: hands a run to the server, and follows it through any restart."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.control import Control, NoAnswer, RunState
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.submissions import Submission
from fedquad_flwr.services.folders import is_running
from fedquad_flwr.services.server_folder import ServerFolder

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
STARTS_WITHIN = 5.0  # seconds, for a server that was started just before this command
STOPS_WITHIN = 20.0


def train(folder: ServerFolder, overrides: list[str]) -> bool:
    """Returns whether the run finished. Its log has said why not."""
    folder.settings()
    asked = Submission(overrides, str(Path.cwd()))
    output = asked.named_folder()
    going = _going_in(output, asked, folder) if output else None
    if output and not going:
        asked.place()  # refuses a folder that is taken, or a run that can't go on
    if not any(is_running(folder.path, "server") for _ in _polls(STARTS_WITHIN)):
        raise FedQuadError(f"the server is not running: `fedquad server start {folder.path}`")
    if len(sites := folder.sites()) < 2:
        raise FedQuadError(
            f"a run needs two sites or more, and the server has admitted {len(sites)}: "
            "`fedquad server admit` adds one"
        )
    name = going or secrets.token_hex(8)
    try:
        if not going:
            folder.submissions.put(name, asked)
        run = _follow(folder, name)
    except KeyboardInterrupt:
        _stop(folder, name)
        raise
    if run.outcome == "stopped":
        log.error("The run was stopped. `resume=FOLDER` goes on with it.")
    elif run.outcome != "completed" and "failed: " not in run.details:
        log.error("The run failed: %s", run.details)
    return run.outcome == "completed"


def _going_in(output: str, asked: Submission, folder: ServerFolder) -> str | None:
    """The name of a submission that has this folder, to be followed in place of a second one."""
    for name in folder.submissions.names():
        other = folder.submissions.get(name)
        if other and other.output == output and not folder.submissions.is_cancelled(name):
            only_resumes = all(each.startswith("resume=") for each in asked.overrides)
            if not only_resumes and asked.overrides != other.overrides:
                raise FedQuadError(
                    f"{output} holds a run that is still going: `resume=` follows it"
                )
            return name
    return None


def _follow(folder: ServerFolder, name: str) -> RunState:
    run = None
    while True:
        try:
            # A server that starts again may have another inner port.
            with closing(Control(folder.authority, folder.settings().inner_port)) as control:
                is_due = name in folder.submissions.names()
                if run := control.runs().get(name):
                    for line in control.log_lines(run.id):
                        log.info("%s", line)
                    if (ended := control.runs().get(name)) and ended.has_ended:
                        return ended
                elif not is_due:
                    raise FedQuadError("the run ended as the server stopped: see its summary.json")
        except NoAnswer:
            if run:
                log.warning("The server has stopped. The run goes on as soon as it is back.")
            run = None
        time.sleep(POLL_SECONDS)


def _stop(folder: ServerFolder, name: str) -> None:
    """Return when the run's folder is free to be resumed. A server that is down is told later."""
    asked = folder.submissions.get(name)
    folder.submissions.cancel(name)
    log.info("Stopping the run.")
    for _ in _polls(STOPS_WITHIN):
        if name in folder.submissions.names() and is_running(folder.path, "server"):
            continue
        if not asked or not asked.output or RunFolder(asked.output).is_free():
            return
        with suppress(FedQuadError), RunFolder(asked.output).held():
            log.info("The run in %s can be resumed.", asked.output)
            return


def _polls(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(POLL_SECONDS)
