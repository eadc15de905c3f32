"""From the data settings to a mapped data set, decoding only what the cache doesn't hold."""

import hashlib
import json
import logging
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.cache import cache_root, open_dataset
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.readers import tiny_imagenet
from fedquad_flwr.data.readers.sources import PUBLISHED, Source, find_source
from fedquad_flwr.data.splits.history import History
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically

log = logging.getLogger(__name__)

VERSION = 3  # raise it when the same files would be decoded or split differently


def load_dataset(
    cfg: DataConfig, room: float = math.inf, history: History | None = None
) -> Dataset:
    """The data set. Its folder is named for its content, wherever and whenever that was read.

    Raises `NoRoom` if it would have to decode more than `room` bytes of images. With the
    `history` of an earlier model, no image that trained it is held out.
    """
    cfg.check("data.")
    cfg = replace(
        cfg, windows=cfg.own_windows, unlabelled=cfg.unlabelled and cfg.name not in PUBLISHED
    )
    if cfg.path:
        path = Path(cfg.path).expanduser()
        # A manifest that is a link keeps its place, because its paths start there.
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        cfg = replace(cfg, path=str(path))
    dataset = _cached(cfg, find_source(cfg), room, history)
    if history:
        train = replace(dataset.train, roles=history.roles_of(dataset.train.pixels))
        dataset = replace(dataset, train=train)
    if cfg.range and not dataset.range:
        log.info("data.range changes nothing here: 8-bit images keep their pixels")
    return replace(dataset, range=None) if cfg.rules == 1 else dataset


def _cached(cfg: DataConfig, source: Source, room: float, history: History | None) -> Dataset:
    entry = _entry(cfg, history)
    for folder in (entry.parents[1], entry.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)

    with suppress(LookupError):
        return _look_up(entry, source)
    with suppress(LookupError):  # the server may name the range that this site measured itself
        own = _look_up(_entry(replace(cfg, range=None), history), source)
        if own.range in ((), tuple(cfg.range or ())):
            return own
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another run that is decoding the same images")
        held = lock.acquire()
    with held:
        with suppress(LookupError):
            return _look_up(entry, source)
        _add(entry, source, cfg, room, history)
        return _look_up(entry, source)


def _entry(cfg: DataConfig, history: History | None) -> Path:
    """The index file for these settings. It holds the source's stamp and its cache folder."""
    numbers = [float(each) for each in (cfg.test_fraction, *(cfg.range or ()))]
    values = asdict(cfg) | {"cache": None, "test_fraction": None, "range": numbers}
    del values["labelled"]  # labels are hidden after decoding
    if not cfg.unlabelled:
        del values["unlabelled"]
    settings = [VERSION, values]
    name = hashlib.sha256(
        json.dumps(settings).encode() + (history.content() if history else b"")
    ).hexdigest()[:32]
    return cache_root(cfg.cache) / "index" / name


def _look_up(entry: Path, source: Source) -> Dataset:
    try:
        known = json.loads(entry.read_bytes())
        if known["stamp"] != source.stamp:
            raise LookupError
        dataset = open_dataset(entry.parents[1] / known["folder"])
    except (OSError, ValueError, FedQuadError) as error:
        raise LookupError from error
    for note in known["notes"]:
        log.info("%s", note)
    return dataset


def _add(
    entry: Path, source: Source, cfg: DataConfig, room: float, history: History | None
) -> None:
    from fedquad_flwr.data.build import build  # loads Pillow, which a cached start doesn't need

    published = cfg.name in PUBLISHED or tiny_imagenet.is_original(Path(str(cfg.path)))
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
    partial.mkdir(0o700)
    try:
        digest, notes = build(source.read(), cfg, partial, published, room, history)
        folder = entry.parents[1] / digest
        with FileLock(entry.with_name("publish.lock")):  # another path may hold the same images
            try:
                open_dataset(folder)
            except FedQuadError:
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            # A run that names the shape and the kind of labels found here need not decode again.
            dataset = open_dataset(folder)
            _, size, _, channels = dataset.train.pixels.shape
            labels = (
                "several" if (dataset.target, cfg.labels) == ("several", "auto") else cfg.labels
            )
            known = json.dumps({"stamp": source.stamp, "folder": digest, "notes": notes})
            shaped = replace(cfg, size=size, channels=channels)
            for each in (cfg, shaped, replace(shaped, labels=labels)):
                write_atomically(_entry(each, history), known)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
