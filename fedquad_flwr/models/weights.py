"""A pretrained backbone's weights file, which the server and every client must hold alike.

A model's spec names the file by its SHA-256 and never by a path. Each process finds its own copy.
"""

import hashlib
import logging
from functools import lru_cache
from pathlib import Path

from fedquad_flwr.errors import FedQuadError

log = logging.getLogger(__name__)

HUB_FILE = "model.safetensors"
HUB_SECONDS = 10  # to wait for the hub's first answer

_FOUND: dict[str, Path] = {}  # the files that this process has seen, by their SHA-256


class OtherWeights(FedQuadError):
    """This machine's weights are not those of the run. The message names no file."""


def from_file(file: str | Path) -> str:
    """Make a file known to this process. Returns its SHA-256."""
    path = Path(file).expanduser()
    try:
        status = path.stat()
        digest = _digest(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise FedQuadError(f"the weights file {path} can't be read: {error.strerror}") from error
    _FOUND[digest] = path
    return digest


def from_hub(repository: str) -> str | None:
    """As `from_file`, for Hugging Face's copy. None if that is not a safetensors file.

    The hub is asked only if its cache on this machine lacks the file.
    """
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, HUB_FILE)
    if isinstance(cached, str):
        return from_file(cached)
    url = hub.hf_hub_url(repository, HUB_FILE)
    try:
        # Asked first, since the download itself would retry for minutes where there is no network.
        hub.get_hf_file_metadata(url, timeout=HUB_SECONDS)
        log.info("Downloading the weights of %s, once", repository)
        return from_file(hub.hf_hub_download(repository, HUB_FILE))
    except hub.errors.EntryNotFoundError:
        return None
    except Exception as error:  # the download's errors share no type
        raise FedQuadError(
            f"the weights of {repository} can't be downloaded ({type(error).__name__}). Without "
            f"internet, bring a copy of {url} and name it "
            "with model.weights=FILE (at a site: weights)"
        ) from error


def path_of(digest: str) -> Path:
    """The file with this SHA-256, which `from_file` or `from_hub` must have met."""
    if digest not in _FOUND:
        raise OtherWeights(f"it has no weights file with the run's SHA-256 ({digest:.12})")
    return _FOUND[digest]


@lru_cache(8)
def _digest(path: Path, size: int, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
