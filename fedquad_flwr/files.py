"""Writing files without losing what is there, even to a crash or a full disk."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content` in one step."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def numbered(parent: Path, name: str) -> Iterator[Path]:
    """The paths to try for something new: NAME, NAME_2, NAME_3, and so on."""
    return (parent / (name if n == 1 else f"{name}_{n}") for n in count(1))
