"""A simulation's scores. Its server has all the images, so it asks no client."""

import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fedquad_flwr.client.alone import rightly
from fedquad_flwr.client.own_head import OwnHead, choose_head
from fedquad_flwr.client.personal import personal_weights
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import rows_by_value
from fedquad_flwr.data.splits.calibration_images import Selection, size_of
from fedquad_flwr.data.splits.partition import Split
from fedquad_flwr.data.splits.partition_file import HELD_OUT
from fedquad_flwr.data.splits.validation_images import validation_images
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import calibration
from fedquad_flwr.evaluation.feature_cache import FeatureCache
from fedquad_flwr.evaluation.retrieval import Retrieval, retrieval, retrieval_among
from fedquad_flwr.evaluation.sample_centres import sample_centres
from fedquad_flwr.evaluation.score import Scores, score
from fedquad_flwr.federation.model import initial_replica
from fedquad_flwr.federation.scorer import Evaluation, Scorer
from fedquad_flwr.files import write_atomically
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.simulation.own_tests import OwnTests
from fedquad_flwr.tensors import Tensors


class PooledScorer(Scorer):
    def __init__(self, cfg: Config, split: Split) -> None:
        super().__init__(cfg, split.dataset.classes)
        self.split, self.dataset = split, split.dataset
        if cfg.model.own_heads and not split.by_site:
            raise FedQuadError("model.own_heads needs the clients to be the data's sites")
        if not len(self.dataset.test):
            raise FedQuadError(
                "the data has no test images (copies of training images don't count): add some, "
                "or raise data.test_fraction"
            )

    def evaluate(
        self,
        model: Replica,
        final: bool,
        previous: Tensor | None,
        unseen: Sequence[int] = (),
        centres: Tensor | None = None,
    ) -> Evaluation:
        def measure(clients: Sequence[int] | None) -> Tensors:
            parts = [
                calibration.confidence_sums(model.network, scores.train_centres, each)
                for each in self._calibration_images(clients)
            ]
            return calibration.total(parts, calibration.no_confidence_sums())

        split, settings = self.split, self.cfg.eval
        scores = self._score(model, split.reference, final or settings.full, settings.scores)
        if final:
            reserved = sum(map(size_of, self._calibration_images(None)))
            found = self.calibrate(reserved, len(split.validation) > 0, unseen, measure)
            spec = calibration.with_calibration(model.network.spec, found)
            summary = scores.summary(previous, spec) | {"calibration": found}
            summary["retrieval"] = self._retrieval(model, scores)
            if self.dataset.unseen:
                summary["unseen_classes"] = self.dataset.unseen_classes
        else:
            summary = scores.summary(previous)
        if split.by_site:
            rows = scores.by_site(self.dataset.sites, self.dataset.test.sites)
            sizes = split.sizes + [len(each) for each in split.unlabelled]
            summary["sites"] = {
                name: {"train_images": int(size), **row}
                for size, (name, row) in zip(sizes, rows.items(), strict=True)
            }
        analysis = scores.analysis()
        if self.cfg.privacy.epsilon is None:
            analysis["split"] = split.counts
        return Evaluation(summary, analysis, scores.test_centres, scores.train_centres)

    @property
    def validates(self) -> bool:
        return bool(self.cfg.eval.validation or self.dataset.val)

    def validate(self, model: Replica) -> float | None:
        images = validation_images(self.cfg, self.dataset, self.split.owners == HELD_OUT)
        return self._score(model, self.split.reference, instead=images).merit()

    def score_personal(
        self, model: Replica, weights: Tensors, states: ClientStates, clients: list[int]
    ) -> dict[int, float]:
        found, tests = {}, OwnTests(self.split, self.cfg.seed)
        for client in clients:
            if test := tests.of(client):
                model.load(personal_weights(weights, states.get(client) or {}))
                found[client] = test.accuracy(rightly(model.network, None, test.images).numpy())
        return found

    def score_by_client(
        self, network: Network, centres: Tensor | None, clients: list[int]
    ) -> dict[int, float]:
        found, tests = {}, OwnTests(self.split, self.cfg.seed)
        # Without cameras, an image is the same for all the clients that have it.
        on_all = rightly(network, centres, self.dataset.test) if tests.cameras is None else None
        for client in clients:
            if test := tests.of(client):
                right = (
                    rightly(network, centres, test.images) if on_all is None else on_all[test.rows]
                )
                found[client] = test.accuracy(right.numpy())
        return found

    def own_centres(self, model: Replica) -> Tensor | None:
        """Sites are asked as real ones would be, so that both give the same model file."""
        if self.split.by_site:
            return None
        least = self.cfg.privacy.min_class_count
        return sample_centres(model.network, self.dataset.train, self.split.train, least)

    def own_heads(self, model: Replica, centres: Tensor | None) -> dict[int, OwnHead]:
        held_out, calibrate = self.split.owners == HELD_OUT, self.cfg.eval.calibrate
        tests = rows_by_value(np.asarray(self.dataset.test.sites), len(self.dataset.sites))
        return {
            site: choose_head(model.network, centres, holder, held_out, tests[site], calibrate)
            for site, holder in enumerate(self.split.holders(0))
            if self.split.sizes[site]
        }

    def untrained(self, model: Replica) -> dict[str, Any]:
        """It is the same for every method, so it is kept in the cache."""
        spec, device, bf16 = (
            replace(model.network.spec, head=True),
            model.device,
            model.network.bf16,
        )
        code, asked = fingerprint(), sorted(self.cfg.eval.scores)
        key = hashlib.sha256(repr((spec, self.cfg.seed, device, bf16, code, asked)).encode())
        key.update(self.split.reference.tobytes())
        path = self.dataset.folder / f"untrained-{key.hexdigest()[:32]}.json"
        if path.exists() and not spec.own_backbone:  # whose code may have changed
            floor = json.loads(path.read_bytes())
        else:
            with_head = initial_replica(spec, self.cfg.seed, device.type, bf16)
            # Not the model's cache: under model.init its frozen weights may be others.
            with_head.network.cache = FeatureCache(self.dataset.folder.parent)
            scores = self._score(with_head, self.split.reference, True, asked)
            floor = scores.summary() | {"retrieval": self._retrieval(with_head, scores)}
            with suppress(OSError):  # a shared cache may be read-only
                write_atomically(path, json.dumps(floor))
        if not model.network.spec.head:
            floor["accuracy"]["head"] = floor["balanced_accuracy"]["head"] = None
        kept = ("accuracy", "balanced_accuracy", "separation", "embedding", "retrieval", "auroc")
        return {key: floor[key] for key in kept if key in floor}

    def _retrieval(self, model: Replica, scores: Scores) -> Retrieval:
        """Among the test images of the unseen classes if there are any, and else among all."""
        if self.dataset.unseen:
            return retrieval_among(model.network, self.dataset.unseen)
        return retrieval(scores.embeddings, scores.label_sets)

    def _score(
        self,
        model: Replica,
        train: np.ndarray,
        full: bool = False,
        scores: Collection[str] = (),
        **on: Any,
    ) -> Scores:
        """A model without a head can be scored only by way of the training images."""
        network, full = model.network, full or not model.network.spec.head
        on["known_centres"] = self.known_centres
        return score(
            network, self.dataset, train, full=full, scores=scores, positive=self.positive, **on
        )

    def _calibration_images(self, clients: Sequence[int] | None) -> list[Selection]:
        """The releasable training images of these clients, or for None the reserved ones."""
        split, train, least = self.split, self.split.source.train, self.cfg.privacy.min_class_count
        if not len(split.train):  # a model trained on no label gets no classifier to calibrate
            return []
        holders = split.holders(least)
        if clients is None:
            held_out = split.owners == HELD_OUT
            return [holder.reserved(held_out) for holder in holders]
        if split.by_site:
            return [holders[each].releasable([(train, split.clients[each])]) for each in clients]
        # There may be a million virtual clients, so their images are taken together.
        rows = np.flatnonzero(np.isin(split.owners, clients) & split.labelled)
        return [[(train, rows[~split.in_small_class(rows, least)])]]
