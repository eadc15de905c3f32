"""Terms declare nothing, so the server learns what they report by a step on made-up images."""

from dataclasses import replace

import numpy as np
import torch

from fedquad_flwr.client.answers import answer_of
from fedquad_flwr.client.loop import train
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.federation.model import initial_replica
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.messages import BadReply, Task
from fedquad_flwr.queries.validation import check_reports, is_report
from fedquad_flwr.tensors import Tensors, under


class Rehearsal:
    def __init__(self, cfg: Config, spec: ModelSpec) -> None:
        self._cfg = replace(cfg, local=replace(cfg.local, epochs=1))
        self._replica = initial_replica(spec, cfg.seed, method=cfg.method)
        self._latest = (0, dict[str, torch.Size]())
        # Our terms report the same on every visit. Others' may go by a client's state or images.
        terms = build_terms(cfg.method)
        self._reports_vary = any(not type(t).__module__.startswith("fedquad_flwr.") for t in terms)
        labels = np.array([0, 0, 1, -1]) % len(spec.classes)
        if spec.target == "several":
            labels = np.eye(len(spec.classes), dtype=np.int8)[labels]
        shape = (len(labels), spec.size, spec.size, spec.channels)
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        self._store = ImageStore(Images(pixels, labels), "cpu")

    def shapes(self, task: Task) -> dict[str, torch.Size]:
        """Of what the terms report. Ours are rehearsed once, and others for each round."""
        if not self._latest[0] or (self._reports_vary and self._latest[0] != task.round):
            self._latest = task.round, self._rehearse(task)
        return self._latest[1]

    def always(self, task: Task) -> list[str] | None:
        """The names of the reports that every client makes, or None if they may vary."""
        return None if self._reports_vary else sorted(self.shapes(task))

    def check(self, task: Task, update: Tensors) -> None:
        """Raise BadReply unless a site's terms could have reported this for the task."""
        check_reports(update, self.always(task))
        for name, shape in sorted(self.shapes(task).items()):
            if name in update and update[name].shape != shape:
                raise BadReply(f"its {name} is not what the method reports")

    def visit(
        self, round_: int, weights: Tensors, shared: Tensors, state: Tensors
    ) -> tuple[Tensors, Tensors]:
        """All that a client with the made-up images would answer, and its state."""
        index = np.arange(len(self._store.labels))
        given = (self._cfg, self._replica, self._store, index, 0, round_, weights, shared, state)
        visit = ClientVisit(*given)
        list(train(visit))
        values, covered, state, _ = answer_of(visit, visit.state)
        return values | (covered(Threshold(0)) if covered else {}), state

    def _rehearse(self, task: Task) -> dict[str, torch.Size]:
        """A first visit, and for terms that may vary also one with its state."""
        shapes, state = dict[str, torch.Size](), Tensors()
        for _ in range(min(task.round, 2) if self._reports_vary else 1):
            sent = under("weights", task.tensors), under("shared", task.tensors)
            values, state = self.visit(task.round, *sent, state)
            shapes |= {name: t.shape for name, t in values.items() if is_report(name)}
        return shapes
