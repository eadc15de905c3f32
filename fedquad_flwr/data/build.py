"""Decoding a listing into a folder of the cache, a batch at a time."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.cache import DESCRIPTION
from fedquad_flwr.data.limits import MAX_CLASSES, MAX_IMAGES, check_count
from fedquad_flwr.data.listing import Listing
from fedquad_flwr.data.splits import assign_splits, numbered
from fedquad_flwr.data.stream import Batch, choose_shape, decoded, with_progress
from fedquad_flwr.errors import FedQuadError

log = logging.getLogger(__name__)


def build(listing: Listing, cfg: DataConfig, folder: Path) -> tuple[str, list[str]]:
    """Fill the empty `folder`. Returns a digest of its content, and notes for the user."""
    check_count(len(listing.labels), MAX_IMAGES, "images")
    check_count(len(set(listing.labels)), MAX_CLASSES, "classes")
    train, test, notes = assign_splits(listing, cfg.test_fraction)
    used = train | test
    masks = {"train": train[used], "test": test[used]}

    names, columns = {}, {}
    for column in ("labels", "sites", "groups"):
        if values := getattr(listing, column):
            names[column], columns[column] = numbered(list(compress(values, used)))
    digest = hashlib.sha256()
    for split, mask in masks.items():
        digest.update(mask.tobytes())
        for column, numbers in columns.items():
            np.save(folder / f"{split}_{column}.npy", numbers[mask])
            digest.update(numbers[mask].tobytes())

    size, channels = choose_shape(listing, cfg.size, cfg.channels)
    count = int(used.sum())
    _check_room(folder, count * size * size * channels)
    log.info(f"Decoding {count:,} images to {size} x {size} x {channels}, once")
    batches = decoded(compress(listing.pictures(), used), size, channels)
    moments, pixel_digest = _write_pixels(
        with_progress(batches, count, "Decoding"), masks, (size, size, channels), folder
    )

    about = {
        "classes": names["labels"],
        "sites": names.get("sites", ()),
        "columns": list(columns),
        "moments": moments.tolist(),
    }
    (folder / DESCRIPTION).write_text(json.dumps(about))
    digest.update(json.dumps(about).encode() + pixel_digest)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return digest.hexdigest()[:32], listing.notes + notes


def _write_pixels(
    batches: Iterable[Batch], masks: dict[str, np.ndarray], shape: tuple[int, ...], folder: Path
) -> tuple[np.ndarray, bytes]:
    """Append to plain files: a full disk is then an error, where a mapped file gives SIGBUS."""
    moments = np.zeros((3, shape[-1]), np.int64)
    digest = hashlib.sha256()
    with ExitStack() as stack:
        files = {s: stack.enter_context((folder / f"{s}_pixels.npy").open("wb")) for s in masks}
        for split, file in files.items():
            full = (int(masks[split].sum()), *shape)
            write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": full})
        for batch in batches:
            digest.update(batch.pixels.data)
            for split, file in files.items():
                if len(pixels := batch.pixels[masks[split][batch.rows]]):
                    file.write(pixels.data)
                    if split == "train":
                        moments += _moments(pixels)
    return moments, digest.digest()


def _moments(pixels: np.ndarray) -> np.ndarray:
    """Summing over images first is far quicker, and a batch is too small to overflow 32 bits."""
    total = pixels.sum(0, np.uint32)
    squares = np.square(pixels, dtype=np.uint16).sum(0, np.uint32)
    count = np.full(pixels.shape[-1], pixels[..., 0].size)
    return np.stack([count, *(each.sum(0, np.int64).sum(0) for each in (total, squares))])


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise FedQuadError(
            f"the decoded images need {needed / 1e9:.2f} GB, and {folder.parent} has"
            f" {free / 1e9:.2f} GB free: lower data.size, or set data.cache to a larger disk"
        )
