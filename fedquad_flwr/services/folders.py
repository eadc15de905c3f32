"""The folder of a server or a site, which holds keys and is used by one `start` at a time."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically


def make_private(folder: Path, data: Path | None = None) -> None:
    """Make the folder, and close it to other accounts. A site's `data` may be inside it.

    A folder such as /srv or /tmp is refused, since closing it would break other programs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    others = (
        each
        for each in folder.iterdir()
        if each.is_dir() and not (data and data.resolve().is_relative_to(each.resolve()))
    )
    if mode & 0o077 and (mode & stat.S_ISVTX or any(others)):
        raise FedQuadError(
            f"{folder} is in use for other things, and keys need a folder that only you can open: "
            "name a new one, or close this one with `chmod 700`"
        )
    folder.chmod(0o700)


def write_secret(path: Path, content: bytes) -> None:
    write_atomically(path, content)
    path.chmod(0o600)


@contextmanager
def only_start(folder: Path, role: str) -> Iterator[None]:
    """Refuse a second `start`. The lock goes with its process, however that ends."""
    try:
        lock = _lock(folder, role).acquire(timeout=1)  # `is_running` holds it for a moment
    except Timeout:
        raise FedQuadError(f"the {role} of {folder} is already running") from None
    with lock:
        yield


def is_running(folder: Path, role: str) -> bool:
    try:
        with _lock(folder, role).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _lock(folder: Path, role: str) -> FileLock:
    return FileLock(folder / f".{role}.lock")
