"""Decoding a listing into a folder of the cache, a batch at a time."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import ExitStack, closing
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedquad_flwr.config.limits import MAX_CLASSES, MAX_IMAGES, check_count
from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.cache import DESCRIPTION
from fedquad_flwr.data.dataset import positions, sorted_names
from fedquad_flwr.data.decode import STORED
from fedquad_flwr.data.images.pixel_range import Range, agreed_range, own_range
from fedquad_flwr.data.images.stream import Unreadable, choose_shape, decoded, with_progress
from fedquad_flwr.data.pixel_file import PixelFile
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.readers.unlabelled import with_unlabelled_rows
from fedquad_flwr.data.splits.assignment import assign_splits, rows_by_site
from fedquad_flwr.data.splits.copies import find_copies
from fedquad_flwr.data.splits.hashed import Hashes
from fedquad_flwr.data.splits.history import History
from fedquad_flwr.data.splits.patients import with_patients
from fedquad_flwr.data.splits.tested_sites import as_test_images, tested_rows, to_choose_a_shape
from fedquad_flwr.data.splits.unlabelled_ties import add_unlabelled, save_unlabelled
from fedquad_flwr.data.splits.unseen import set_apart, unseen_rows
from fedquad_flwr.errors import FedQuadError, NoRoom

log = logging.getLogger(__name__)


def build(
    listing: Listing,
    cfg: DataConfig,
    folder: Path,
    published: bool,
    room: float,
    history: History | None,
) -> tuple[str, list[str]]:
    """Fill the empty `folder`. Returns a digest of its content, and notes for the user.

    A `published` data set keeps its official split, whatever copies it has.
    """
    check_count(len(listing.labels) + len(listing.unlabelled), MAX_IMAGES, "images")
    check_count(len(listing.numbered()[0]), MAX_CLASSES, "classes")
    if listing.several and cfg.unseen_classes:
        raise FedQuadError("data.unseen_classes needs one label an image, and these have several")
    unseen = unseen_rows(listing.labels, cfg.unseen_classes)
    tested = tested_rows(listing, cfg.test_sites)
    listing = as_test_images(listing, tested)
    # Unlabelled images are decoded last, and have no part in how the others are read or split.
    whole, count = with_unlabelled_rows(listing), len(listing.labels)
    wanted, pixel_range, ties = np.ones(len(whole.labels), bool), None, None
    if cfg.rules == 1:
        masks, groups, notes = assign_splits(listing, cfg.test_fraction)
        masks.pop("val", None)
        wanted = masks["train"] | masks["test"]
    size, channels = choose_shape(
        to_choose_a_shape(listing, tested) if count else whole, cfg.size, cfg.channels, cfg.rules
    )
    _check_room(folder, int(wanted.sum()) * size * size * channels, room)
    log.info(f"Decoding {wanted.sum():,} images to {size} x {size} x {channels}, once")

    # The split depends on the pixels, so all images go to one file first.
    with closing(PixelFile(folder / "train_pixels.npy", (size, size, channels))) as pixels:
        if cfg.rules == 1:
            _decode(listing, wanted, pixels, None, False, folder)
        else:
            pixel_range = tuple(map(float, cfg.range or ()))
            stored = _decode(whole, wanted, pixels, pixel_range, cfg.own_windows, folder)
            ignored = unseen if tested.all() else unseen | tested
            ignored = np.pad(ignored, (0, len(wanted) - count))
            if not stored["deep"].any():
                pixel_range = ()
            elif cfg.private and not pixel_range:  # a measured one would show the extreme images
                log.info(
                    "Each image is scaled by its own values, unless data.range gives one range"
                )
            elif not pixel_range and (pixel_range := _measured_range(whole, stored, ignored)):
                log.info("Decoding them again, now that their range of values is known")
                _decode(whole, wanted, pixels, pixel_range, cfg.own_windows, folder)
            masks, groups, notes = dict.fromkeys(("train", "test"), unseen), None, []  # no rows
            if count:
                ids = stored["ids"][:count] * (cfg.columns.group is None)
                hashes = Hashes(listing, ids) if cfg.private else None
                listing = listing if hashes else with_patients(listing, ids)
                copies = None if published else find_copies(pixels, stored[:count])
                roles = _roles(history, pixels, count) if history else None
                drawn = hashes.for_testing if hashes else None
                masks, groups, notes = assign_splits(
                    listing, cfg.test_fraction, copies, roles, drawn
                )
                if hashes:
                    groups, notes = hashes.groups, hashes.notes + notes
                masks = set_apart(masks, unseen)
            if listing.unlabelled:
                masks, ties, said = add_unlabelled(whole, masks, pixels, stored, cfg)
                notes += said
        moments, pixel_digest = _write_splits(
            pixels, {s: mask[wanted] for s, mask in masks.items()}, folder
        )

    labelled = {split: mask[:count] for split, mask in masks.items() if split != "unlabelled"}
    sites = sorted_names(compress(whole.sites or (), np.any(list(masks.values()), 0)))
    digest, about = _save_columns(listing, labelled, groups, sites, folder, cfg.private)
    if ties is not None:
        digest.update(save_unlabelled(whole, masks, ties, sites, folder))
        about["unlabelled"] = True
    about["moments"] = moments.tolist()
    if "val" in masks:
        about["val"] = True
    if unseen.any():  # they are the last by name, so the other classes keep their numbers
        apart = set(sorted_names(compress(listing.labels, unseen)))
        about["unseen_classes"] = [name for name in about["classes"] if name in apart]
        about["classes"] = [name for name in about["classes"] if name not in apart]
    if pixel_range:
        about["range"] = pixel_range
    (folder / DESCRIPTION).write_text(json.dumps(about))
    digest.update(json.dumps(about).encode() + pixel_digest)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return digest.hexdigest()[:32], listing.notes + notes


def _decode(
    listing: Listing,
    wanted: np.ndarray,
    pixels: PixelFile,
    pixel_range: Range | None,
    windows: bool,
    folder: Path,
) -> np.ndarray:
    """Write the wanted images, and return how each was stored."""
    stored = np.zeros(wanted.sum(), STORED)
    pictures = compress(listing.pictures(), wanted)
    batches = decoded(pictures, *pixels.shape[1:], pixel_range, give_up=True, windows=windows)
    try:
        for batch in with_progress(batches, len(stored), "Decoding"):
            pixels.write(int(batch.rows[0]), batch.pixels)
            stored[batch.rows] = batch.stored
    except Unreadable as error:
        raise error.listed_in(folder.with_suffix(".unreadable.txt")) from None
    return stored


def _roles(history: History, pixels: PixelFile, count: int) -> np.ndarray:
    return np.concatenate([history.roles_of(batch) for _, batch in pixels.batches(count)])


def _measured_range(listing: Listing, stored: np.ndarray, ignored: np.ndarray) -> Range:
    """The range of pixel values, agreed as real sites would: each measures its deep training
    images, or without any its other deep ones. The `ignored` ones don't count."""
    training, ranges = np.array(listing.splits) == "train", []
    for rows in rows_by_site(listing).values():
        deep = rows[stored["deep"][rows] & ~ignored[rows]]
        own = stored[deep[training[deep]] if training[deep].any() else deep]
        ranges.append(own_range(own["extent"], own["fractions"]))
    return agreed_range(ranges)


def _write_splits(
    pixels: PixelFile, masks: dict[str, np.ndarray], folder: Path
) -> tuple[np.ndarray, bytes]:
    """Move test and val images to their own files, leaving only training images in `pixels`.

    Returns the training images' moments, and a digest of the images of all splits.
    """
    moments = np.zeros((3, pixels.shape[-1]), np.int64)
    digest, used = hashlib.sha256(), np.any(list(masks.values()), 0)
    with ExitStack() as stack:
        files, counts = {"train": pixels}, dict.fromkeys(masks, 0)
        for split in masks.keys() - files.keys():
            file = PixelFile(folder / f"{split}_pixels.npy", pixels.shape)
            files[split] = stack.enter_context(closing(file))
        for rows, batch in pixels.batches(len(used)):
            digest.update((batch if used[rows].all() else batch[used[rows]]).data)
            for split, file in files.items():
                if len(own := batch[masks[split][rows]]):
                    file.write(counts[split], own)
                    counts[split] += len(own)
                    if split == "train":
                        moments += _moments(own)
        for split, file in files.items():
            file.keep(counts[split])
    return moments, digest.digest()


def _save_columns(
    listing: Listing,
    masks: dict[str, np.ndarray],
    groups: np.ndarray | None,
    sites: tuple[str, ...],
    folder: Path,
    hashed: bool,
) -> tuple[Any, dict[str, Any]]:
    """Save the labels, sites and groups. Returns their running hash and dataset.json entries."""
    used = np.any(list(masks.values()), 0)
    columns = {}
    classes, columns["labels"] = listing.numbered(used)
    if listing.sites:
        columns["sites"] = positions(list(compress(listing.sites, used)), sites)
    if groups is not None:
        # A hash stays as it is, whichever other groups there are.
        numbers = groups[used]
        columns["groups"] = numbers if hashed else np.unique(numbers, return_inverse=True)[1]
    digest = hashlib.sha256()
    for split, mask in masks.items():
        digest.update(mask[used].tobytes())
        for column, numbers in columns.items():
            np.save(folder / f"{split}_{column}.npy", numbers[mask[used]])
            digest.update(numbers[mask[used]].tobytes())
    about = {"classes": classes, "sites": sites, "columns": list(columns)}
    return digest, about | ({"unnamed": listing.several.unnamed} if listing.several else {})


def _moments(pixels: np.ndarray) -> np.ndarray:
    """Summing over images first is far quicker, and a batch is too small to overflow 32 bits."""
    total = pixels.sum(0, np.uint32)
    squares = np.square(pixels, dtype=np.uint16).sum(0, np.uint32)
    count = np.full(pixels.shape[-1], pixels[..., 0].size)
    return np.stack([count, *(each.sum(0, np.int64).sum(0) for each in (total, squares))])


def _check_room(folder: Path, needed: int, room: float) -> None:
    if needed > room:
        raise NoRoom(f"the decoded images need {needed / 1e9:.2f} GB, more than is allowed")
    if needed > (free := shutil.disk_usage(folder).free):
        raise FedQuadError(
            f"the decoded images need {needed / 1e9:.2f} GB, and {folder.parent} has"
            f" {free / 1e9:.2f} GB free: lower data.size, or set data.cache to a larger disk"
        )
