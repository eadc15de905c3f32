"""An .npz with MedMNIST's names: train_images, train_labels, and the same for val and test."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from fedquad_flwr.config.limits import (
    MAX_CHANNELS,
    MAX_IMAGES,
    MAX_LABEL_CELLS,
    MAX_PIXELS,
    MIN_SIZE,
    check_count,
)
from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.readers.labels import check_labels
from fedquad_flwr.data.readers.listing import Listing, Packed
from fedquad_flwr.data.readers.several_labels import from_matrix, several_labels
from fedquad_flwr.data.readers.split_names import split_of
from fedquad_flwr.errors import FedQuadError


def list_npz(path: Path, channels: int | None, rules: int = 2, asked: str = "auto") -> Listing:
    """`channels` is data.channels: it tells an image with many channels from a volume.

    `asked` is data.labels.
    """
    present: list[str] = []
    listing = Listing(lambda: chain(*(_images(path, key) for key in present)), [], [])
    samples, labels = [], []
    with _opened(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        for split, prefix in _splits(keys, rules):
            if absent := {f"{prefix}_images", f"{prefix}_labels"} - set(keys):
                raise ValueError(f"{absent.pop()} is missing; it holds {some(keys)}")
            with archive.open(f"{prefix}_images.npy") as file:
                shape = _header(file)[0]
            if shape[:1] == (0,):
                listing.untested |= {""} if split == "test" else set()
                continue
            samples.append(_sample(f"{prefix}_images", shape, channels))
            check_count(shape[0], MAX_IMAGES, "images")
            with archive.open(f"{prefix}_labels.npy") as file:
                labels.append(_labels(f"{prefix}_labels", file, shape[0]))
            listing.splits += [split] * shape[0]
            present.append(f"{prefix}_images")
        if not present:
            raise ValueError(f"it needs train_images and train_labels, and holds {some(keys)}")
        columns = _label(listing, labels, asked)
        if rules > 1:
            listing.several = several_labels(listing.labels, asked, columns)
            if not listing.several:
                check_labels(listing.labels, asked)
    listing.samples = list(samples)
    return listing


def _splits(keys: list[str], rules: int) -> list[tuple[str, str]]:
    """Each split, and what its arrays' names start with, such as `valid` or `Testing`."""
    prefixes = sorted({key[:-7] for key in keys if key.endswith(("_images", "_labels"))})
    return [
        (split, prefix)
        for split in ("train", "val", "test")
        for prefix in prefixes
        if prefix == split or (rules > 1 and split_of(prefix) == split)
    ]


def named_images(path: Path, channels: int) -> Iterator[Packed]:
    """The images of every array whose name ends in "images". They need no labels."""
    with _opened(path) as archive:
        for key in (name[:-4] for name in archive.namelist() if name.endswith("images.npy")):
            with archive.open(f"{key}.npy") as file:
                _sample(key, _header(file)[0], channels)
            for row, image in enumerate(_images(path, key)):
                yield Packed(f"{path}:{key}[{row}]", image)


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise FedQuadError(f"{path} is damaged, or not an .npz ({error})") from error
    except (ValueError, FedQuadError) as error:
        raise FedQuadError(f"{path}: {error}") from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError(
            f"{file.name} holds Python objects, which are unsafe to load: save numbers, or text"
            " with .astype(str)"
        )
    return shape, fortran, dtype


def _images(path: Path, key: str) -> Iterator[np.ndarray]:
    """One image at a time, so that the file may be larger than memory."""
    with _opened(path) as archive, archive.open(f"{key}.npy") as file:
        shape, fortran, dtype = _header(file)
        if fortran:  # each image is strewn over the whole array
            whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            yield from map(_channels_last, whole)
            return
        length = math.prod(shape[1:]) * dtype.itemsize
        for _ in range(shape[0]):
            yield _channels_last(np.frombuffer(file.read(length), dtype).reshape(shape[1:]))


def _channels_last(image: np.ndarray) -> np.ndarray:
    first = image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[2] not in (1, 3)
    return image.transpose(1, 2, 0) if first else np.atleast_3d(image)


def _sample(key: str, shape: tuple[int, ...], channels: int | None) -> np.ndarray:
    """A blank of the images' shape, if that is a shape of 2-D images."""
    found = f"{key} has the shape {shape}"
    if len(shape) < 3:
        raise ValueError(f"{found}, not (images, height, width[, channels])")
    sample = _channels_last(np.broadcast_to(np.uint8(0), shape[1:]))
    height, width, depth = sample.shape[:3]
    if sample.ndim > 3 or depth > MAX_CHANNELS:
        raise ValueError(f"{found}, and 3-D volumes are not supported")
    if depth not in (1, 3, channels) and not (depth == 4 and channels in (1, 3)):
        rgba = ", or data.channels=3 for RGBA" if depth == 4 else ""
        raise ValueError(
            f"{found}, and 3-D volumes are not supported. If the last axis is channels, set"
            f" data.channels={depth}{rgba}"
        )
    if min(height, width) < MIN_SIZE:
        raise ValueError(f"{found}, and an image needs at least {MIN_SIZE} pixels a side")
    check_count(height * width, MAX_PIXELS, "pixels in an image")
    return sample


def _labels(key: str, file: IO[bytes], count: int) -> np.ndarray:
    """A row for each image: its class, or a 0 or 1 for each label."""
    shape, fortran, dtype = _header(file)
    if shape[:1] != (count,) or 0 in shape or sum(length > 1 for length in shape[1:]) > 1:
        raise ValueError(f"{key} has the shape {shape}, for {count:,} images")
    check_count(math.prod(shape), MAX_LABEL_CELLS, "images times labels")
    labels = np.frombuffer(file.read(), dtype, math.prod(shape))
    labels = labels.reshape(count, -1, order="F" if fortran else "C")
    if labels.shape[1] > 1:
        if dtype.kind not in "biuf" or not np.isin(labels, (1, 0, -1)).all():
            raise ValueError(f"{key} has a column for each label, so it must hold only 1, 0 and -1")
        return labels.astype(np.int8)
    if dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == np.rint(labels))).all():
            raise ValueError(f"{key} holds fractions or NaN, which are not classes")
        return labels.astype(np.int64)
    return labels


def _label(listing: Listing, splits: list[np.ndarray], asked: str) -> list[str]:
    """Give the listing its splits' labels. Returns the columns' names, if they are a matrix."""
    if len(widths := {each.shape[1] for each in splits}) > 1:
        raise ValueError(f"its splits' labels have {sorted(widths)} columns, and must agree")
    if widths == {1}:
        values = (value for each in splits for value in each[:, 0].tolist())
        listing.labels = [v.decode() if isinstance(v, bytes) else str(v) for v in values]
        return []
    names = [str(column) for column in range(widths.pop())]
    found = from_matrix(names, np.concatenate(splits), asked, "image {}".format)
    listing.labels, listing.notes = found.cells, found.notes
    return names
