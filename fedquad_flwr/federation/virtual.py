"""Virtual clients: one data set, split by the server and scored by it."""

import copy
import hashlib
import json
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.device import choose_device, choose_precision
from fedquad_flwr.client.memory import clients_that_fit
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.calibration_images import Selection, size_of
from fedquad_flwr.data.splits.partition import Split
from fedquad_flwr.data.splits.partition_file import HELD_OUT
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import calibration
from fedquad_flwr.evaluation.probe import check_probe
from fedquad_flwr.evaluation.score import Scores, score
from fedquad_flwr.federation.messages import Link, Task
from fedquad_flwr.federation.population import Evaluation, Population, model_spec, positive_class
from fedquad_flwr.federation.selection import MOST_THREADS, balanced_groups, threads_per_client
from fedquad_flwr.files import write_atomically
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.hardware import cores
from fedquad_flwr.tensors import Tensors


class VirtualClients(Population):
    def __init__(
        self, cfg: Config, split: Split, link: Link, record: dict[str, Any] | None = None
    ) -> None:
        self.cfg, self.split, self.link = copy.deepcopy(cfg), split, link
        self.dataset: Dataset = split.dataset
        self.sizes, self.timeout = split.sizes, cfg.faults.round_timeout
        _, size, _, channels = self.dataset.train.pixels.shape
        dataset = self.dataset
        self.spec = model_spec(cfg, dataset.classes, size, channels, dataset.moments, dataset.range)
        self._positive = positive_class(cfg, self.spec.classes)
        if "probe" in cfg.eval.scores:
            check_probe(len(self.spec.classes), cfg.model.embedding)
        if not len(self.dataset.test):
            raise FedQuadError(
                "the data has no test images (copies of training images don't count): add some, "
                "or raise data.test_fraction"
            )
        owners = hashlib.sha256(split.owners.tobytes()).hexdigest()
        self._record = {"data": self.dataset.folder.name, "split": owners}
        if record not in (None, self._record):
            raise FedQuadError("the images or their split have changed since this run began")
        # The server of a cluster may have other hardware than its workers.
        device = "cpu" if cfg.runtime.device == "cpu" else choose_device("auto")
        bf16 = choose_precision(cfg.runtime.precision, device) == "bf16"
        self.replica = self.initial_replica(self.spec, device, bf16)
        self._messages = 1
        self.cfg.clients = len(self.sizes)
        self.cfg.eval.calibration_share = split.calibration_share
        largest, is_new = int(self.sizes.max()), record is None
        self._at_once = clients_that_fit(cfg, self.replica.network, largest, refuse=is_new)
        # The fewer clients fit in memory, the more cores there are for each.
        spare = min(cores() // self._at_once, MOST_THREADS) if self._short_of_memory else 1
        threads = max(threads_per_client(cfg, self.sizes, cores()), spare)
        self.cfg.runtime.threads = cfg.runtime.threads or threads

    def greet(self) -> None:
        """Have the workers find the data, and settle the device and the precision."""
        runtime, details = self.cfg.runtime, {"folder": str(self.dataset.folder)}
        tasks = [Task("hello", self.cfg, details=details) for _ in range(self.link.workers())]
        replies = [reply for _, reply in self.link.exchange(tasks, self.cfg.faults.connect_timeout)]
        for reply in replies:
            if reply.error:
                raise FedQuadError(reply.error)
            if reply.details["code"] != fingerprint():
                raise FedQuadError("a worker runs other FedQuad code than the server does")
        runtime.device = min(reply.details["device"] for reply in replies)
        runtime.precision = max(reply.details["precision"] for reply in replies)
        # Clients with many threads need more cores than their worker's own.
        room = sum(reply.details["cores"] for reply in replies) // (runtime.threads or 1)
        self._messages = max(len(self.link.nodes()), min(len(replies), room))
        if runtime.device == "cuda":  # only the clients of one message share a GPU
            self._messages = len(replies)

    def groups(self, clients: list[int], most: int) -> list[list[int]]:
        count = max(self._messages, math.ceil(len(clients) / most))
        if self._short_of_memory:
            count = min(count, self._at_once)
        return balanced_groups(clients, self.sizes, count)

    def address(self, task: Task) -> Task:
        task.details["folder"] = str(self.dataset.folder)
        if self._short_of_memory:
            task.details["lanes"] = self._at_once // min(self._at_once, self._messages)
        for client in task.clients:
            task.tensors[f"index/{client}"] = torch.tensor(self.split.clients[client])
        return task

    def evaluate(
        self, weights: Tensors, final: bool, previous: Tensor | None, unseen: Sequence[int] = ()
    ) -> Evaluation:
        full = final or self.cfg.eval.full
        scores = self._score(weights, self.split.train, full, self.cfg.eval.scores)
        if final:
            found = self.calibrate(unseen, partial(self._confidence_sums, scores.train_centres))
            summary = scores.summary(previous, calibration.with_calibration(self.spec, found))
            summary["calibration"] = found
        else:
            summary = scores.summary(previous)
        if self.split.by_site:
            rows = scores.by_site(self.dataset.sites, self.dataset.test.sites)
            summary["sites"] = {
                name: {"train_images": int(size), **row}
                for size, (name, row) in zip(self.sizes, rows.items(), strict=True)
            }
        analysis = scores.analysis() | {"split": self.split.counts}
        return Evaluation(summary, analysis, scores.test_centres, scores.train_centres)

    def reserved_images(self) -> int:
        return sum(map(size_of, self._calibration_images(None)))

    def holds_out_images(self) -> bool:
        return len(self.split.validation) > 0  # a saved split may, whatever the settings say

    def validate(self, weights: Tensors) -> float:
        held_out: Any = {"test": self.dataset.train, "test_index": self.split.validation}
        return self._score(weights, self.split.train, **held_out).accuracy()

    def score_alone(self, client: int, weights: Tensors) -> dict[str, float | None]:
        scores = self._score(weights, self.split.clients[client])
        rows = scores.by_site(self.dataset.sites, self.dataset.test.sites)
        own = rows[self.key(client)]["accuracy"] if self.split.by_site else None
        return {"own": own, "all": scores.accuracy()}

    def untrained(self) -> dict[str, Any]:
        """It is the same for every method, so it is kept in the cache."""
        spec, device, bf16 = replace(self.spec, head=True), self.replica.device, self._bf16
        code, asked = fingerprint(), sorted(self.cfg.eval.scores)
        key = hashlib.sha256(repr((spec, self.cfg.seed, device, bf16, code, asked)).encode())
        key.update(self.split.train.tobytes())
        path = self.dataset.folder / f"untrained-{key.hexdigest()[:32]}.json"
        if path.exists():
            floor = json.loads(path.read_bytes())
        else:
            network = self.initial_replica(spec, device.type, bf16).network
            floor = score(
                network, self.dataset, self.split.train, full=True, scores=asked
            ).summary()
            with suppress(OSError):  # a shared cache may be read-only
                write_atomically(path, json.dumps(floor))
        if not self.spec.head:
            floor["accuracy"]["head"] = floor["balanced_accuracy"]["head"] = None
        return {k: floor[k] for k in ("accuracy", "balanced_accuracy", "separation", "embedding")}

    def describe(self) -> dict[str, Any]:
        return {
            "mode": "simulation",
            "test_images": len(self.dataset.test),
            "device": self.cfg.runtime.device,
            "precision": self.cfg.runtime.precision,
            "min_class_count": self.cfg.privacy.min_class_count,
        }

    def record(self) -> dict[str, Any]:
        return self._record

    def key(self, client: int) -> str:
        return self.dataset.sites[client] if self.split.by_site else super().key(client)

    @property
    def _short_of_memory(self) -> bool:
        """Fewer clients' steps fit in memory than there are cores to train them."""
        return self.replica.device.type == "cpu" and self._at_once < cores()

    @property
    def _bf16(self) -> bool:
        return self.replica.network.bf16

    def _score(
        self,
        weights: Tensors,
        train: np.ndarray,
        full: bool = False,
        scores: Collection[str] = (),
        **on: Any,
    ) -> Scores:
        """A model without a head can be scored only by way of the training images."""
        self.replica.load(weights)
        network, full = self.replica.network, full or not self.spec.head
        return score(
            network, self.dataset, train, full=full, scores=scores, positive=self._positive, **on
        )

    def _confidence_sums(self, centres: Tensor | None, clients: Sequence[int] | None) -> Tensors:
        network, selections = self.replica.network, self._calibration_images(clients)
        parts = [calibration.confidence_sums(network, centres, each) for each in selections]
        return calibration.total(parts, calibration.no_confidence_sums())

    def _calibration_images(self, clients: Sequence[int] | None) -> list[Selection]:
        """The releasable training images of these clients, or for None the reserved ones."""
        split, train, least = self.split, self.dataset.train, self.cfg.privacy.min_class_count
        holders = split.holders(least)
        if clients is None:
            held_out = split.owners == HELD_OUT
            return [holder.reserved(held_out) for holder in holders]
        if split.by_site:
            return [holders[each].releasable([(train, split.clients[each])]) for each in clients]
        # There may be a million virtual clients, so their images are taken together.
        rows = np.flatnonzero(np.isin(split.owners, clients))
        return [[(train, rows[split.counts[split.owners[rows], train.labels[rows]] >= least])]]
