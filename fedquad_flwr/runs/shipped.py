"""The model that a run ends with, and its results."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.federation.distribution import distribute
from fedquad_flwr.federation.messages import Link
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.server import FinalModel, Server
from fedquad_flwr.files import write_atomically
from fedquad_flwr.runs.checkpoint import Checkpoint
from fedquad_flwr.runs.folder import ANALYSIS, MODEL
from fedquad_flwr.runs.model_file import load_model, save_model


class Shipped(FinalModel):
    def results(self, lines: list[dict[str, Any]], notes: dict[str, Any]) -> dict[str, Any]:
        """The entries of summary.json."""
        results = dict(self.evaluation.summary, quadruplet_share=_share(lines))
        sent = [self.traffic, notes.get("whitening_bytes", {}), *(line["bytes"] for line in lines)]
        results["bytes"] = {way: sum(each.get(way, 0) for each in sent) for way in ("down", "up")}
        return results | {key: notes[key] for key in notes.keys() & {"best_round"}}

    def save(self, folder: Path) -> None:
        save_model(folder / MODEL, self.network, self.centres, "fp32")
        arrays = io.BytesIO()
        np.savez_compressed(arrays, **self.evaluation.analysis)  # type: ignore[arg-type]
        write_atomically(folder / ANALYSIS, arrays.getvalue())


def ship(population: Population, link: Link, checkpoint: Checkpoint) -> Shipped:
    """The final model of a run that has got as far as `checkpoint`. Real sites get their copy."""
    stored = (checkpoint.state, checkpoint.clients, checkpoint.notes, checkpoint.kept)
    return Shipped(**vars(Server(population, link, *stored).final_model()))


def send_stored_model(
    cfg: Config, link: Link, folder: Path, summary: dict[str, Any], record: dict[str, Any] | None
) -> dict[str, Any]:
    """Send a finished run's model file, unchanged, to the sites that lack it.

    `record` is the checkpoint's `population`, if there is one. Returns the summary, with each
    site's `has_model` brought up to date.
    """
    spec = load_model(folder / MODEL)[0].spec  # a damaged file is named, and isn't sent
    sites = summary["sites"]
    lacking = [name for name, row in sites.items() if not row["has_model"]]
    stored = distribute(cfg, link, spec, record, lacking, (folder / MODEL).read_bytes())
    return summary | {"sites": sites | {name: sites[name] | {"has_model": True} for name in stored}}


def _share(lines: list[dict[str, Any]]) -> float | None:
    """Of all anchors, those that had a full quadruplet."""
    rounds = [line for line in lines if line["quadruplet_share"] is not None]
    shares, images = ([line[key] for line in rounds] for key in ("quadruplet_share", "images"))
    return float(np.average(shares, weights=images)) if rounds else None
