"""A saved split: each image's owner, and a mark of the data that it was made for."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.errors import FedQuadError

SPLIT_FILE = "split.npz"
HELD_OUT = -1  # the owner of a validation image


@dataclass(frozen=True)
class SavedSplit:
    owners: np.ndarray
    clients: int
    validation: float
    by_site: bool


def save_split(path: Path, split: SavedSplit, dataset: Dataset) -> None:
    """Write a new file; an existing one raises FileExistsError."""
    with path.open("xb") as file:
        np.savez_compressed(file, data=_fingerprint(dataset), **vars(split))


def load_split(path: Path, dataset: Dataset) -> SavedSplit:
    """`path` is the file or its folder."""
    path = path / SPLIT_FILE if path.is_dir() else path
    if not path.is_file():
        raise FedQuadError(f"partition.path: there is no saved split at {path}")
    refusal = FedQuadError(f"partition.path: {path} is not a split saved by `fedquad partition`")
    try:
        with np.load(path) as file:
            data, owners, clients = str(file["data"]), file["owners"], int(file["clients"])
            split = SavedSplit(owners, clients, float(file["validation"]), bool(file["by_site"]))
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise refusal from error
    if data != _fingerprint(dataset):
        raise FedQuadError(
            f"partition.path: {path} was made for other data (other images, order or size)"
        )
    if owners.dtype != np.int64 or owners.shape != dataset.train.labels.shape:
        raise refusal
    if owners.min() < HELD_OUT or owners.max() >= clients:
        raise refusal
    return split


def _fingerprint(dataset: Dataset) -> str:
    """The same wherever the data lies, so that a split can be shared."""
    digest = hashlib.sha256(json.dumps([dataset.classes, dataset.moments.tolist()]).encode())
    digest.update(dataset.train.labels.astype("<i8").tobytes())
    return digest.hexdigest()
