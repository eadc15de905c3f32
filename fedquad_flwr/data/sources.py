"""Which reader the data settings ask for, and whether its files have changed."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data import manifest, tiny_imagenet
from fedquad_flwr.data.cache import cache_root
from fedquad_flwr.data.cifar import list_cifar
from fedquad_flwr.data.download import ARCHIVES, download
from fedquad_flwr.data.folders import list_folders
from fedquad_flwr.data.listing import Listing
from fedquad_flwr.data.npz import list_npz
from fedquad_flwr.errors import FedQuadError

KINDS = "a folder of class folders, a CSV manifest or an .npz"


class Source(NamedTuple):
    stamp: str  # quick to take, and changes whenever the files do
    read: Callable[[], Listing]


def check_path(cfg: DataConfig) -> None:
    """The mistakes that show without reading anything."""
    if cfg.name == "digits" and cfg.path:
        raise FedQuadError("data=digits takes no data.path: add data=custom to read your own")
    if cfg.path and not Path(cfg.path).exists():
        raise FedQuadError(f"{cfg.path} does not exist")
    if not cfg.path and cfg.name not in ("digits", *ARCHIVES):
        raise FedQuadError(f"data={cfg.name} needs data.path: {KINDS}")


def find_source(cfg: DataConfig) -> Source:
    check_path(cfg)
    if cfg.name == "digits":
        return Source("digits", _list_digits)
    if cfg.name in ARCHIVES:
        return _official_source(cfg)
    return own_source(Path(str(cfg.path)), cfg.channels)


def own_source(path: Path, channels: int | None) -> Source:
    """A user's own images."""
    if not path.exists():
        raise FedQuadError(f"{path} does not exist")
    if tiny_imagenet.is_original(path):
        return _listed(tiny_imagenet.list_unpacked(path))
    if path.is_dir():
        return _listed(list_folders(str(path)))
    if path.suffix.lower() in manifest.SUFFIXES:
        return _listed(manifest.list_manifest(path))
    if path.suffix.lower() == ".npz":
        return Source(_stamp([str(path)]), partial(list_npz, path, channels))
    raise FedQuadError(f"{path} is not {KINDS}")


def _official_source(cfg: DataConfig) -> Source:
    tiny = cfg.name == "tiny_imagenet"
    read = tiny_imagenet.list_packed if tiny else partial(list_cifar, cfg.name)
    if not cfg.path:
        return Source(
            cfg.name, lambda: read(download(cfg.name, cache_root(cfg.cache) / "downloads"))
        )
    given, archive = Path(cfg.path), ARCHIVES[cfg.name]
    path = next(filter(Path.exists, (given / archive.folder, given / archive.file)), given)
    if path.is_file() and path.suffix in (".gz", ".tgz", ".tar", ".zip"):
        return Source(_stamp([str(path)]), partial(read, path))
    if not tiny and any((path / name).is_file() for name in ("batches.meta", "meta")):
        return Source(_stamp(sorted(map(str, path.iterdir()))), partial(read, path))
    return own_source(path, cfg.channels)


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
        except (OSError, ValueError):  # decoding will name it, with all the others
            state = "missing"
        digest.update(f"{path}\0{state}\0".encode(errors="backslashreplace"))
    return digest.hexdigest()


def _list_digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    labels = [str(label) for label in digits.target]
    return Listing(partial(iter, images), labels, ["train"] * len(labels), samples=[images[0]])
