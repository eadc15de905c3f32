"""A real site: one client, whose images only its own operator can name."""

import copy
import logging
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.holdout import hold_out
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import scores
from fedquad_flwr.evaluation.classifiers import centre_logits
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.statistics import SITE_MIN_CLASS_COUNT, release
from fedquad_flwr.federation.sums import BadUpdate
from fedquad_flwr.federation.worker import Worker, site_stream
from fedquad_flwr.hardware import cores
from fedquad_flwr.models.network import Network
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import under

log = logging.getLogger(__name__)


class Refusal(FedQuadError):
    """An error worded for the server: it names no file."""


@dataclass(frozen=True)
class SiteSettings:
    """From the SuperNode's own --node-config."""

    data_path: Path
    output: Path
    name: str | None = None
    threads: int | None = None
    min_class_count: int = SITE_MIN_CLASS_COUNT


class SiteWorker(Worker):
    def __init__(
        self, settings: SiteSettings, deliver: Callable[[Path, Network, Tensor | None], None]
    ) -> None:
        """`deliver(folder, network, centres)` stores the final model."""
        super().__init__(cores())
        self.settings, self._deliver = settings, deliver
        self._loaded: dict[tuple[Any, ...], Dataset] = {}

    def handle(self, task: Task) -> Reply:
        runtime = replace(
            task.cfg.runtime, threads=self.settings.threads or task.cfg.runtime.threads
        )
        details = task.details | {"geometry": False}
        cfg = replace(task.cfg, runtime=runtime)
        return super().handle(replace(task, cfg=cfg, details=details, clients=task.clients[:1]))

    def on_hello(self, task: Task) -> Reply:
        dataset, reply = self.dataset(task), super().on_hello(task)
        _, size, _, channels = dataset.train.pixels.shape
        reply.details |= {
            "name": self.settings.name,
            "id": _digest(f"{self._machine}{self.settings.data_path}"),
            "machine": self._machine,
            "classes": dataset.classes,
            "size": size,
            "channels": channels,
            "moments": dataset.moments.tolist(),
            "train_images": len(self.images_of(task, dataset, 0)),
            "test_images": len(dataset.test),
            "min_class_count": self.min_class_count(task),
        }
        return reply

    def on_centres(self, task: Task) -> Reply:
        dataset = self.dataset(task)
        index, classes = self.images_of(task, dataset, 0), len(dataset.classes)
        labels = torch.tensor(dataset.train.labels[index])
        rows = {"centres": self._embed(task, dataset.train, index)[1]}
        return Reply(tensors=release(rows, labels, classes, self.min_class_count(task)))

    def on_score(self, task: Task) -> Reply:
        """Counts on the held-out images. The final model is also stored here."""
        dataset, centres = self.dataset(task), task.tensors.get("centres")
        images, index = dataset.test, np.arange(len(dataset.test))
        if task.details.get("validation"):
            images, index = dataset.train, np.flatnonzero(self._held_out(task, dataset))
        network, embeddings = self._embed(task, images, index)
        with torch.no_grad():
            logits = (
                network.head(embeddings) if network.head else centre_logits(embeddings, centres)
            )  # type: ignore[arg-type]
        labels, classes = torch.tensor(images.labels[index]), len(dataset.classes)
        counts = {"confusion": scores.confusion(labels, logits.argmax(1), classes)}
        # With few images of a class, a histogram of scores would show single images.
        if classes == 2 and task.details.get("final"):
            positive = int(task.details["positive"])
            found = scores.score_histograms(scores.log_odds(logits, positive), labels == positive)
            counts["histograms"] = found * (
                found.sum(1, keepdim=True) >= self.min_class_count(task)
            )
        if name := task.details.get("final"):
            folder = self.settings.output / re.sub(r"[^\w-]", "_", str(name))[:200]
            self._deliver(folder, network, centres)
        return Reply(tensors=counts)

    def dataset(self, task: Task) -> Dataset:
        """Of the server's data settings, only the shape and the held-out share count here."""
        wanted, spec = task.cfg.data, task.spec
        shape = (spec.size, spec.channels) if spec else (wanted.size, wanted.channels)
        if shape not in self._loaded:
            cfg = DataConfig("custom", str(self.settings.data_path), *shape, wanted.test_fraction)
            try:
                self._loaded[shape] = load_dataset(cfg)
            except (FedQuadError, OSError) as error:
                log.error("%s", error)
                raise Refusal("its data cannot be read; run `fedquad check` at the site") from error
        dataset = self._loaded[shape]
        if len(dataset.train) < self.min_class_count(task):
            raise Refusal(f"it has fewer than {self.min_class_count(task)} training images")
        if spec and not set(dataset.classes) <= set(spec.classes):
            raise Refusal("it has classes that the sites did not agree on before round 1")
        return dataset.relabelled(spec.classes) if spec else dataset

    def images_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        return np.flatnonzero(~self._held_out(task, dataset))

    def stream_of(self, task: Task, dataset: Dataset, client: int) -> int:
        return site_stream(dataset, self.images_of(task, dataset, client))

    def min_class_count(self, task: Task) -> int:
        return max(
            SITE_MIN_CLASS_COUNT, self.settings.min_class_count, super().min_class_count(task)
        )

    def explain(self, error: Exception) -> str:
        """Any other error's text may hold a path, so it stays in the site's log."""
        if isinstance(error, Refusal | BadUpdate):
            return str(error)
        log.error("A task failed", exc_info=error)
        return f"{type(error).__name__}; the site's log has the details"

    @cached_property
    def _machine(self) -> str:
        return _digest(socket.gethostname())

    def _held_out(self, task: Task, dataset: Dataset) -> np.ndarray:
        train, fraction = dataset.train, task.cfg.eval.validation
        if not fraction:
            return np.zeros(len(train), bool)
        return hold_out(
            train.labels, train.groups, fraction, generator(task.cfg.seed, "validation")
        )

    def _embed(self, task: Task, images: Images, index: np.ndarray) -> tuple[Network, Tensor]:
        """In fp32, as `fedquad predict` does. The network comes back on the CPU."""
        runtime = replace(task.cfg.runtime, precision="fp32")
        torch.set_num_threads(runtime.threads or 1)
        with self.replicas(
            replace(task, cfg=replace(task.cfg, runtime=runtime))
        ).borrow() as replica:
            replica.load(under("weights", task.tensors))
            embeddings = embed(replica.network, images.pixels, index).cpu()
            return copy.deepcopy(replica.network).cpu(), embeddings


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]
