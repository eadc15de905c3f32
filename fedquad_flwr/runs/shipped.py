"""The model that a run ends with, and its results."""

import copy
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedquad_flwr.federation.messages import Link
from fedquad_flwr.federation.population import Evaluation, Population
from fedquad_flwr.federation.surveys import solved
from fedquad_flwr.files import write_atomically
from fedquad_flwr.models.network import Network
from fedquad_flwr.runs.checkpoint import Checkpoint
from fedquad_flwr.runs.folder import ANALYSIS, MODEL
from fedquad_flwr.runs.model_file import save_model
from fedquad_flwr.tensors import under


@dataclass
class Shipped:
    network: Network
    evaluation: Evaluation
    traffic: dict[str, int]  # of the exchange that solved its classifier

    def results(self, lines: list[dict[str, Any]], notes: dict[str, Any]) -> dict[str, Any]:
        """The entries of summary.json."""
        results = dict(self.evaluation.summary, quadruplet_share=_share(lines))
        sent = [self.traffic, notes.get("whitening_bytes", {}), *(line["bytes"] for line in lines)]
        results["bytes"] = {way: sum(each.get(way, 0) for each in sent) for way in ("down", "up")}
        return results | {key: notes[key] for key in notes.keys() & {"best_round"}}

    def save(self, folder: Path) -> None:
        centres = None if self.network.spec.head else self.evaluation.train_centres
        save_model(folder / MODEL, self.network, centres, "fp32")
        arrays = io.BytesIO()
        np.savez_compressed(arrays, **self.evaluation.analysis)  # type: ignore[arg-type]
        write_atomically(folder / ANALYSIS, arrays.getvalue())


def ship(population: Population, link: Link, checkpoint: Checkpoint) -> Shipped:
    """From the best round under early stopping, else the last. Real sites get their copy."""
    best, traffic = under("best", checkpoint.kept), dict[str, int]()
    clients, trained = checkpoint.notes.get("trained", []), best or checkpoint.state.weights
    with solved(population, link, trained, clients, traffic) as weights:
        # A solved classifier has an embedding of its own, in which nothing has moved.
        previous = None if clients else checkpoint.kept.get("centres")
        evaluation = population.evaluate(weights, True, previous)
        if population.cfg.eval.validation and clients:
            evaluation.summary["validation"] = population.validate(weights)
        population.replica.load(weights)
        return Shipped(copy.deepcopy(population.replica.network), evaluation, traffic)


def _share(lines: list[dict[str, Any]]) -> float | None:
    """Of all anchors, those that had a full quadruplet."""
    rounds = [line for line in lines if line["quadruplet_share"] is not None]
    shares, images = ([line[key] for line in rounds] for key in ("quadruplet_share", "images"))
    return float(np.average(shares, weights=images)) if rounds else None
