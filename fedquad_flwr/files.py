"""Writing files without losing what is there, even to a crash or a full disk."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content` in one step. Of several writers, the last one wins."""
    partial = _partial(path.parent)
    try:
        with naming(path), partial.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replacing_together(folder: Path, last: tuple[str, ...]) -> Iterator[Path]:
    """Gives an empty folder to write in. Then all its files move into `folder`, or none does.

    The files named in `last` move last, in that order.
    """
    staging = _partial(folder)
    new, old, moved = staging / "new", staging / "old", []
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        names = [*sorted({path.name for path in new.iterdir()} - set(last)), *last]
        for name in names:
            if (folder / name).exists():
                shutil.copy2(folder / name, old / name)
        for name in names:
            moved.append(name)
            (new / name).replace(folder / name)
    except BaseException:
        for name in reversed(moved):
            if (old / name).exists():
                (old / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Delete what a killed writer left. Nobody else may be writing there."""
    for path in folder.glob(".*.partial"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's error for a failed write doesn't say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = str(path)
        raise


def numbered(parent: Path, name: str) -> Iterator[Path]:
    """The paths to try for something new: NAME, NAME_2, NAME_3, and so on."""
    return (parent / (name if n == 1 else f"{name}_{n}") for n in count(1))


def _partial(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.partial"
