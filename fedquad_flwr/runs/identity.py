"""Which data a run was made on, whatever its path was. Runs on other data are never pooled."""

import hashlib
import json
from pathlib import Path
from typing import Any

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.partition_file import load_split, owners_digest
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs.folder import RunFolder


def simulated_data_id(cfg: Config, dataset: Dataset) -> str:
    """Of the images, their labels and the test split, and of a saved split among the clients."""
    if cfg.partition.name != "saved":
        return dataset.folder.name
    saved = load_split(Path(str(cfg.partition.path)), dataset)
    digest = owners_digest(saved.owners)
    if saved.distortion:
        digest = hashlib.sha256(f"{digest}{saved.distortion}".encode()).hexdigest()
    return _with_split(dataset.folder.name, digest)


def deployed_data_id(record: dict[str, Any]) -> str:
    """From a checkpoint's record of the sites. Format 1 has no digests, so its totals stand in."""
    totals = [record["spec"][key] for key in ("classes", "mean", "std")]
    sites = {
        site["name"]: site.get("data") or [site["train_images"], site["test_images"], totals]
        for site in record["sites"]
    }
    return hashlib.sha256(json.dumps(sites, sort_keys=True).encode()).hexdigest()[:32]


def data_id_of(path: Path) -> str | None:
    """A stored run's. Format 1 has it only in its checkpoint, which may have been deleted."""
    folder = RunFolder(path)
    if known := folder.summary().get("data_id"):
        return str(known)
    try:
        if not (record := folder.population()):
            return None
        if "sites" in record:
            return deployed_data_id(record)
        if folder.config().partition.name == "saved":
            return _with_split(record["data"], record["split"])
        return str(record["data"])
    except (FedQuadError, KeyError, TypeError):
        return None


def _with_split(data: str, owners: str) -> str:
    return f"{data}+{owners[:16]}"
