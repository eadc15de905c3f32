"""Tiny-ImageNet in its original layout. val/ is the test split, because test/ has no labels."""

import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from fedquad_flwr.data.readers.listing import Listing, Packed
from fedquad_flwr.data.readers.walk import walk_images
from fedquad_flwr.errors import FedQuadError

ANNOTATIONS = "val/val_annotations.txt"
TRAINING_IMAGE = re.compile(r"train/([^/.]+)/(?:images/)?[^/.][^/]*\.JPEG")


def is_original(folder: Path) -> bool:
    """Many people sort val/ into class folders, and it is then read like any others."""
    return (folder / ANNOTATIONS).is_file() and any((folder / "val/images").glob("*.JPEG"))


def list_unpacked(folder: Path) -> Listing:
    prefix = f"{folder}/"
    files = (path.removeprefix(prefix) for path in walk_images(f"{prefix}train"))
    names, labels, splits = _rows(files, (folder / ANNOTATIONS).read_bytes(), folder)
    return Listing(lambda: (prefix + name for name in names), labels, splits)


def list_packed(path: Path) -> Listing:
    prefix = "tiny-imagenet-200/"
    damaged = FedQuadError(f"{path} is damaged, or not tiny-imagenet-200.zip")
    try:
        with ZipFile(path) as archive:
            members = (name.removeprefix(prefix) for name in archive.namelist())
            names, labels, splits = _rows(members, archive.read(prefix + ANNOTATIONS), path)
    except (BadZipFile, KeyError) as error:
        raise damaged from error

    def pictures() -> Iterator[Packed]:
        try:
            with ZipFile(path) as archive:
                yield from (Packed(name, archive.read(prefix + name)) for name in names)
        except (BadZipFile, KeyError, zlib.error) as error:
            raise damaged from error

    return Listing(pictures, labels, splits)


def _rows(
    files: Iterable[str], annotations: bytes, source: Path
) -> tuple[list[str], list[str], list[str]]:
    train = sorted((found[0], found[1]) for found in map(TRAINING_IMAGE.fullmatch, files) if found)
    lines = map(str.split, annotations.decode(errors="replace").splitlines())
    test = sorted((f"val/images/{cells[0]}", cells[1]) for cells in lines if len(cells) > 1)
    if not train or not test:
        raise FedQuadError(f"{source} lacks Tiny-ImageNet's train/ images or {ANNOTATIONS}")
    names, labels = map(list, zip(*train, *test, strict=True))
    return names, labels, ["train"] * len(train) + ["test"] * len(test)
