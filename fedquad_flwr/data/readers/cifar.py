"""CIFAR-10 and CIFAR-100, from the official Python archives, packed or unpacked."""

import hashlib
import pickle
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.errors import FedQuadError


def list_cifar(name: str, path: Path) -> Listing:
    from torchvision.datasets import CIFAR10, CIFAR100

    official = {"cifar10": CIFAR10, "cifar100": CIFAR100}[name]
    meta = official.meta
    checksums = dict([*official.train_list, *official.test_list, (meta["filename"], meta["md5"])])
    loaded = {}
    for file, content in _contents(path, set(checksums)):
        # A pickle can run code, so only the very bytes that were checked are opened.
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != checksums[file]:
            raise FedQuadError(
                f"{file} in {path} is not the official {name} file: download it again"
            )
        with warnings.catch_warnings(action="ignore"):  # NumPy remarks on Python 2's pickles
            loaded[file] = pickle.loads(content, encoding="latin1")
    if absent := sorted(checksums.keys() - loaded.keys()):
        raise FedQuadError(f"{path} lacks {absent[0]}: data={name} reads {official.filename}")

    classes = loaded[meta["filename"]][meta["key"]]
    arrays: list[Any] = []
    listing = Listing(lambda: chain.from_iterable(arrays), [], [])
    for split, files in (("train", official.train_list), ("test", official.test_list)):
        for file, _ in files:
            batch = loaded[file]
            arrays.append(batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
            listing.labels += [classes[i] for i in batch.get("fine_labels") or batch["labels"]]
            listing.splits += [split] * len(batch["data"])
    return listing


def _contents(path: Path, names: set[str]) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        yield from ((name, (path / name).read_bytes()) for name in names if (path / name).is_file())
        return
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if (name := Path(member.name).name) in names and member.isfile():
                    yield name, archive.extractfile(member).read()  # type: ignore[union-attr]
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise FedQuadError(f"{path} is damaged, or not a .tar.gz") from error
