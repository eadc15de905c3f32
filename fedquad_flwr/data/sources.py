"""Which reader the data settings ask for, and whether its files have changed."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.folders import list_folders
from fedquad_flwr.data.listing import Listing
from fedquad_flwr.errors import FedQuadError


class Source(NamedTuple):
    stamp: str  # quick to take, and changes whenever the files do
    read: Callable[[], Listing]


def find_source(cfg: DataConfig) -> Source:
    if cfg.name == "digits":
        if cfg.path:
            raise FedQuadError("data=digits takes no data.path: add data=custom to read your own")
        return Source("digits", _list_digits)
    if not cfg.path:
        raise FedQuadError(f"data={cfg.name} needs data.path: class folders, a .csv or an .npz")
    path = Path(cfg.path)
    if not path.exists():
        raise FedQuadError(f"data.path: {path} does not exist")
    return _listed(list_folders(str(path)))


def _listed(listing: Listing) -> Source:
    """A source whose pictures are files."""
    columns = (listing.labels, listing.splits, listing.sites or [], listing.groups or [])
    text = repr((columns, sorted(listing.untested), listing.notes))
    return Source(_stamp(map(str, listing.pictures()), text), lambda: listing)


def _stamp(paths: Iterable[str], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116 (pathlib takes several times as long)
            # ctime moves even when a copy keeps the old size and mtime.
            state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        except OSError:  # decoding will name it, with all the others
            state = "missing"
        digest.update(os.fsencode(f"{path}\0{state}\0"))
    return digest.hexdigest()


def _list_digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    labels = [str(label) for label in digits.target]
    return Listing(partial(iter, images), labels, ["train"] * len(labels), samples=[images[0]])
