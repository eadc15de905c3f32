"""Opening a decoded data set. This needs NumPy alone.

A data set's folder holds dataset.json and, for each split, a .npy file for each field of `Images`.
"""

import json
import os
from dataclasses import fields
from pathlib import Path

import numpy as np

from fedquad_flwr.data.dataset import Dataset, Images, Unlabelled
from fedquad_flwr.data.labels import ABSENT
from fedquad_flwr.errors import FedQuadError

DESCRIPTION = "dataset.json"


def cache_root(configured: str | None) -> Path:
    chosen = configured or os.environ.get("FEDQUAD_CACHE") or "~/.cache/fedquad"
    return Path(chosen).expanduser().absolute()


def open_dataset(folder: Path | str) -> Dataset:
    """The data set in a cache's folder, with its pixels mapped read-only."""
    folder = Path(folder)
    try:
        about = json.loads((folder / DESCRIPTION).read_bytes())
        train, test = (_open_split(folder, name, about["columns"]) for name in ("train", "test"))
        moments = np.array(about["moments"], np.int64)
        val = _open_split(folder, "val", about["columns"]) if about.get("val") else None
        classes, sites = tuple(about["classes"]), tuple(about["sites"])
        range_, apart = (tuple(about.get(key, ())) for key in ("range", "unseen_classes"))
        unseen = _open_split(folder, "unseen", about["columns"]) if apart else None
        found = (folder, classes, sites, train, test, moments, val, range_, apart, unseen)
        unlabelled = _open_unlabelled(folder) if about.get("unlabelled") else None
        return Dataset(*found, unnamed=about.get("unnamed", ABSENT), unlabelled=unlabelled)
    except (OSError, ValueError, KeyError, EOFError) as error:
        raise FedQuadError(
            f"the decoded images in {folder} are missing or damaged on this machine. On a cluster,"
            " set data.cache to a folder that every node sees"
        ) from error


def _open_unlabelled(folder: Path) -> Unlabelled:
    files = (folder / f"unlabelled_{each.name}.npy" for each in fields(Unlabelled))
    return Unlabelled(*(np.asarray(np.load(file, mmap_mode="r")) for file in files))


def _open_split(folder: Path, split: str, columns: list[str]) -> Images:
    pixels = np.asarray(np.load(folder / f"{split}_pixels.npy", mmap_mode="r"))
    return Images(pixels, **{name: np.load(folder / f"{split}_{name}.npy") for name in columns})
