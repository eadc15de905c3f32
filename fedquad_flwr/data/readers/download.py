"""The official archives of the paper's data sets."""

import logging
import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedquad_flwr.errors import FedQuadError

log = logging.getLogger(__name__)

SILENT_SECONDS = 10  # a server that sends nothing for this long has stalled


class Archive(NamedTuple):
    file: str
    folder: str  # what it unpacks to


ARCHIVES = {
    "cifar10": Archive("cifar-10-python.tar.gz", "cifar-10-batches-py"),
    "cifar100": Archive("cifar-100-python.tar.gz", "cifar-100-python"),
    "tiny_imagenet": Archive("tiny-imagenet-200.zip", "tiny-imagenet-200"),
}


def download(name: str, folder: Path) -> Path:
    """The archive in `folder`, fetched unless it is there and its checksum matches."""
    from torchvision.datasets.utils import check_integrity

    url, md5 = _origin(name)
    path = folder / ARCHIVES[name].file
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        if check_integrity(path, md5):
            return path
        try:
            _fetch(url, path)
            if not check_integrity(path, md5):
                raise OSError("it arrived cut short or changed")
        except (OSError, HTTPException) as error:
            path.unlink(missing_ok=True)
            raise FedQuadError(
                f"can't download {url} ({error}). Set data.path to a copy of that archive, packed"
                " or unpacked, or to a folder with train/ and test/ class folders"
            ) from error
    return path


def _fetch(url: str, path: Path) -> None:
    """Not torchvision's download_url, which sets no time limit."""
    from tqdm import tqdm

    with urllib.request.urlopen(url, timeout=SILENT_SECONDS) as response, path.open("wb") as file:
        log.info(f"Downloading {url}, once")
        with tqdm.wrapattr(file, "write", response.length, disable=None, delay=1) as counted:
            shutil.copyfileobj(response, counted)


def _origin(name: str) -> tuple[str, str]:
    """An archive's address and its MD5."""
    from torchvision.datasets import CIFAR10, CIFAR100

    return {
        "cifar10": (CIFAR10.url, CIFAR10.tgz_md5),
        "cifar100": (CIFAR100.url, CIFAR100.tgz_md5),
        "tiny_imagenet": (
            "https://cs231n.stanford.edu/tiny-imagenet-200.zip",
            "90528d7ca1a48142e341f4ef8d21d0de",
        ),
    }[name]
