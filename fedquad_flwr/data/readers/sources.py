"""Which reader the data settings ask for, and whether its files have changed."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedquad_flwr.config.schema import ColumnsConfig, DataConfig
from fedquad_flwr.data.cache import cache_root
from fedquad_flwr.data.readers import tiny_imagenet
from fedquad_flwr.data.readers.cifar import list_cifar
from fedquad_flwr.data.readers.download import ARCHIVES, download
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.readers.manifests.columns import ManifestSettings, NeedsManifest
from fedquad_flwr.data.readers.manifests.in_folder import list_folder
from fedquad_flwr.data.readers.manifests.manifest import list_manifest
from fedquad_flwr.data.readers.npz import list_npz
from fedquad_flwr.data.readers.several_labels import several_labels
from fedquad_flwr.data.readers.unlabelled import as_asked
from fedquad_flwr.data.readers.walk import SUFFIXES
from fedquad_flwr.errors import FedQuadError

PUBLISHED = ("digits", *ARCHIVES)
KINDS = "class folders, a manifest, a folder that holds one, or an .npz"


class Source(NamedTuple):
    stamp: str  # quick to take, and changes whenever the files do
    read: Callable[[], Listing]


def check_path(cfg: DataConfig) -> None:
    """The mistakes that show without reading anything."""
    if cfg.name == "digits" and cfg.path:
        raise FedQuadError("data=digits takes no data.path: add data=custom to read your own")
    if cfg.path and not Path(cfg.path).exists():
        raise FedQuadError(f"{cfg.path} does not exist")
    if cfg.images and not Path(cfg.images).expanduser().is_dir():
        raise FedQuadError(f"data.images={cfg.images} is not a folder")
    if not cfg.path and cfg.name not in PUBLISHED:
        raise FedQuadError(f"data={cfg.name} needs data.path: {KINDS}")


def find_source(cfg: DataConfig) -> Source:
    check_path(cfg)
    if cfg.name == "digits":
        return Source("digits", _list_digits)
    if cfg.name in ARCHIVES:
        return _official_source(cfg)
    return _files_source(Path(str(cfg.path)), cfg.channels, ManifestSettings.of(cfg))


def own_source(
    path: Path, channels: int | None, columns: ColumnsConfig | None = None, labels: str = "auto"
) -> Source:
    """Labelled images to score a model on. `columns` are its run's, which a manifest may lack."""
    named = replace(columns or ColumnsConfig(), group="none")
    return _files_source(path, channels, ManifestSettings(named, strict=False, labels=labels))


def _files_source(path: Path, channels: int | None, settings: ManifestSettings) -> Source:
    if not path.exists():
        raise FedQuadError(f"{path} does not exist")
    if tiny_imagenet.is_original(path):
        return _listed(tiny_imagenet.list_unpacked(path))
    if path.is_dir():
        listing = list_folder(str(path), settings)
        if not listing.several and settings.labels in ("several", "words"):  # class folders
            listing.several = several_labels(listing.labels, settings.labels)
        return _listed(as_asked(listing, settings.unlabelled, str(path)))
    if path.suffix.lower() == ".npz":
        if settings.need_manifest():
            raise NeedsManifest(f"data.columns and data.images are for manifests, not {path}")
        read = partial(list_npz, path, channels, settings.rules, settings.labels)
        return Source(files_stamp([str(path)]), read)
    if path.name.lower().endswith(SUFFIXES) or not path.is_file():
        raise FedQuadError(f"{path} is not {KINDS}")
    return _listed(as_asked(list_manifest(path, settings), settings.unlabelled, str(path)))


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
        return Source(files_stamp([str(path)]), partial(read, path))
    if not tiny and any((path / name).is_file() for name in ("batches.meta", "meta")):
        return Source(files_stamp(sorted(map(str, path.iterdir()))), partial(read, path))
    return _files_source(path, cfg.channels, ManifestSettings.of(cfg))


def _listed(listing: Listing) -> Source:
    """A source whose pictures are files."""
    columns = (listing.labels, listing.splits, listing.sites or [], listing.groups or [])
    text = repr((columns, sorted(listing.untested), listing.notes))
    text += "".join(map(repr, listing.unlabelled))
    paths = [*map(str, listing.pictures()), *(each.path for each in listing.unlabelled)]
    return Source(files_stamp(paths, text), lambda: listing)


def files_stamp(paths: Iterable[str], text: str = "") -> str:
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
