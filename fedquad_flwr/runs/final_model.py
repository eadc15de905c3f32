"""The model that a run ends with: its files, and its entries in the summary."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from fedquad_flwr.federation.server import FinalModel
from fedquad_flwr.files import write_atomically
from fedquad_flwr.runs.folder import ANALYSIS, MODEL
from fedquad_flwr.runs.model_file import save_model


def results_of(
    final: FinalModel, lines: list[dict[str, Any]], notes: dict[str, Any]
) -> dict[str, Any]:
    results = dict(final.evaluation.summary, quadruplet_share=_share(lines))
    sent = [final.traffic, *(line["bytes"] for line in lines)]
    sent += [notes.get(name, {}) for name in ("whitening_bytes", "scoring_bytes")]
    results["bytes"] = {way: sum(each.get(way, 0) for each in sent) for way in ("down", "up")}
    return results | {key: notes[key] for key in notes.keys() & {"best_round"}}


def save_final_model(final: FinalModel, folder: Path) -> None:
    save_model(folder / MODEL, final.network, final.centres, "fp32")
    arrays = io.BytesIO()
    np.savez_compressed(arrays, **final.evaluation.analysis)  # type: ignore[arg-type]
    write_atomically(folder / ANALYSIS, arrays.getvalue())


def _share(lines: list[dict[str, Any]]) -> float | None:
    """Of all anchors, those that had a full quadruplet."""
    rounds = [line for line in lines if line["quadruplet_share"] is not None]
    shares, images = ([line[key] for line in rounds] for key in ("quadruplet_share", "images"))
    return float(np.average(shares, weights=images)) if rounds else None
