"""A saved split: each image's owner, and a mark of the data that it was made for."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fedquad_flwr.config.schema import Config, PartitionConfig
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.distortion import Distortion
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.seeds import generator

SPLIT_FILE = "split.npz"
HELD_OUT = -1  # the owner of a validation image


@dataclass(frozen=True)
class SavedSplit:
    owners: np.ndarray
    clients: int
    validation: float
    by_site: bool
    rules: int  # data.rules, under which its images were read
    distortion: Distortion = field(default_factory=Distortion)


def owners_digest(owners: np.ndarray) -> str:
    """What a run knows its split by."""
    return hashlib.sha256(owners.tobytes()).hexdigest()


def save_split(path: Path, split: SavedSplit, dataset: Dataset) -> None:
    """Write a new file; an existing one raises FileExistsError."""
    values: dict[str, Any] = vars(split) | {"distortion": json.dumps(asdict(split.distortion))}
    with path.open("xb") as file:
        np.savez_compressed(file, data=_fingerprint(dataset), **values)


def with_saved_rules(cfg: Config) -> Config:
    """The settings, changed to read the images as they were read for their saved split."""
    if cfg.partition.name != "saved" or cfg.partition.path is None:
        return cfg
    rules = min(cfg.data.rules, _read(Path(cfg.partition.path))[0].rules)
    return replace(cfg, data=replace(cfg.data, rules=rules))


def load_split(path: Path, dataset: Dataset) -> SavedSplit:
    """`path` is the file or its folder."""
    split, data = _read(path)
    if data != _fingerprint(dataset):
        raise FedQuadError(
            f"partition.path: {path} was made for other data (other images, order, size or range)"
        )
    owners = split.owners
    if owners.dtype != np.int64 or owners.shape != (len(dataset.train),):
        raise _not_a_split(path)
    if owners.min() < HELD_OUT or owners.max() >= split.clients:
        raise _not_a_split(path)
    return split


def _read(path: Path) -> tuple[SavedSplit, str]:
    """The split, and its data's fingerprint."""
    path = path / SPLIT_FILE if path.is_dir() else path
    if not path.is_file():
        raise FedQuadError(f"partition.path: there is no saved split at {path}")
    try:
        with np.load(path) as file:
            settings = int(file["clients"]), float(file["validation"]), bool(file["by_site"])
            rules = int(file.get("rules", 1))  # format 1 didn't record them
            how = Distortion(**json.loads(str(file.get("distortion", "{}"))))
            PartitionConfig(**{k: v for k, v in vars(how).items() if k != "seed"}).check()
            generator(how.seed, "trial")  # which refuses what is no seed
            return SavedSplit(file["owners"], *settings, rules, how), str(file["data"])
    except (BadZipFile, EOFError, FedQuadError, KeyError, TypeError, ValueError) as error:
        raise _not_a_split(path) from error


def _not_a_split(path: Path) -> FedQuadError:
    return FedQuadError(f"partition.path: {path} is not a split saved by `fedquad partition`")


def _fingerprint(dataset: Dataset) -> str:
    """The same wherever the data lies, so that a split can be shared."""
    digest = hashlib.sha256(json.dumps([dataset.classes, dataset.moments.tolist()]).encode())
    digest.update(dataset.train.labels.astype("<i8").tobytes())
    return digest.hexdigest()
