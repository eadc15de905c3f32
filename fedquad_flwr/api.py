"""`fedquad_flwr.train`: a run from a script or a notebook.

The run gets a process of its own. Flower, Ray and Hydra each change their process's logging,
environment or signal handlers, and only one simulation can run in it at a time.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.hardware import keep_to_quota
from fedquad_flwr.terminal import log_to

if TYPE_CHECKING:
    from fedquad_flwr.inference import Model

# Unlike `multiprocessing`, this doesn't run the caller's script again, so that needs no main guard.
_PROGRAM = """
import json, sys
sys.path[:], overrides, answer = json.loads(input())
from fedquad_flwr.api import _train_for_caller
_train_for_caller(overrides, answer)
"""


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path  # its folder
    summary: dict[str, Any] = field(repr=False)  # as in summary.json
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl, one a round
    backbone: str | None = field(repr=False)  # as the overrides name it; never from a stored run

    @cached_property
    def model(self) -> "Model":
        """The trained model, read from the folder on first use."""
        from fedquad_flwr.inference import load

        return load(self.path, backbone=self.backbone)


def train(overrides: Sequence[str] = ()) -> Run:
    """Train one run as `fedquad train OVERRIDE ...` does, with its log on `sys.stderr`.

    Raises FedQuadError if the settings are refused or the run fails. A KeyboardInterrupt stops
    the run so that it can be resumed, and is then raised again.
    """
    if isinstance(overrides, str) or not (
        isinstance(overrides, Sequence) and all(isinstance(each, str) for each in overrides)
    ):
        raise FedQuadError(f"train takes a list of overrides like ['rounds=3'], not {overrides!r}")
    with tempfile.TemporaryFile() as answer:
        code = _in_new_process(list(overrides), answer.fileno())
        answer.seek(0)
        outcome = json.loads(answer.read() or "{}")
    if "path" not in outcome:
        raise FedQuadError(outcome.get("error", f"the run's process ended with exit code {code}"))
    return Run(**outcome | {"path": Path(outcome["path"])})


def _in_new_process(overrides: list[str], answer: int) -> int:
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        pass_fds=[answer],
        start_new_session=True,  # so that Ctrl-C reaches the run once, by way of its input
    )
    assert process.stdin and process.stdout
    try:
        path = [str(Path(entry).absolute()) for entry in sys.path]
        print(json.dumps([path, overrides, answer]), file=process.stdin, flush=True)
        for line in process.stdout:
            print(line, end="", file=sys.stderr, flush=True)
    finally:
        last_words, _ = process.communicate()  # closes its input, and waits for it
        print(last_words, end="", file=sys.stderr)
    return process.returncode


def _train_for_caller(overrides: list[str], answer: int) -> None:
    """The new process's side. It writes the outcome to the file descriptor `answer`."""
    threading.Thread(target=_stop_with_caller, daemon=True).start()
    keep_to_quota()
    log_to(logging.StreamHandler())
    from fedquad_flwr.cli.train import run_one
    from fedquad_flwr.config.compose import compose
    from fedquad_flwr.config.schema import Job
    from fedquad_flwr.runs.folder import RunFolder

    outcome: dict[str, Any]
    try:
        asked = compose(overrides)
        cfg = run_one(Job(asked, overrides))
        folder = RunFolder(str(cfg.output))
        summary = folder.summary()
        metrics = list(folder.read_rounds(summary["rounds"]))
        outcome = {"path": str(folder.path), "summary": summary, "metrics": metrics}
        outcome["backbone"] = (
            cfg.model.backbone if cfg.model.backbone == asked.model.backbone else None
        )
    except Exception as error:
        if not isinstance(error, FedQuadError | OSError):
            logging.getLogger(__name__).exception("unexpected error")
        outcome = {"error": describe(error)}
    with os.fdopen(answer, "w") as file:
        json.dump(outcome, file)


def _stop_with_caller() -> None:
    """The input ends when the caller is interrupted, or has died."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
