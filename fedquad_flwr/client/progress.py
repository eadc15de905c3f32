"""Progress within a task that takes long, in the worker's log."""

import logging
import math
import time
from collections.abc import Generator
from datetime import timedelta
from typing import TypeVar

from fedquad_flwr.config.stages import stages_of
from fedquad_flwr.queries.messages import Task

log = logging.getLogger(__name__)

SECONDS = 15.0  # between lines, and before the first

Result = TypeVar("Result")


class Progress:
    """`sizes` holds the images of each of the task's clients."""

    def __init__(self, task: Task, sizes: dict[int, int]) -> None:
        self._task, self._sizes = task, sizes
        cfg, final = task.cfg, task.kind == "personal"
        stages = [each for each in stages_of(cfg.method) if (each.model == "final") == final]
        trains = task.kind in ("train", "alone", "personal")
        self._epochs = sum(each.epochs or cfg.local.epochs for each in stages) if trains else 0
        self._done = dict.fromkeys(sizes, 0.0)  # each client's images, times its share of steps
        self._started = self._shown = time.monotonic()

    def watch(
        self, client: int, job: Generator[None, None, Result]
    ) -> Generator[None, None, Result]:
        """The same job. One that trains pauses after each step, and any other once."""
        size, local = self._sizes[client], self._task.cfg.local
        batches = max(1, math.ceil((size - 1) / local.batch_size))
        stride = size / (self._epochs * batches) if self._epochs else size
        while True:
            try:
                next(job)
            except StopIteration as end:
                return end.value
            self._done[client] += stride
            if (now := time.monotonic()) > self._shown + SECONDS:
                self._shown = now
                self._show(now - self._started)
            yield

    def _show(self, seconds: float) -> None:
        task, share = self._task, sum(self._done.values()) / sum(self._sizes.values())
        doing = {"train": f"round {task.round}", "alone": "training alone", "personal": "tuning"}
        log.info(
            "%s: %.0f%% of %d clients' work, about %s to go",
            doing.get(task.kind, "summing"),
            100 * share, len(self._sizes), timedelta(seconds=round(seconds * (1 / share - 1))),
        )  # fmt: skip
