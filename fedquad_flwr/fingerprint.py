"""Telling whether two processes run the same code."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


@cache
def fingerprint() -> str:
    """A digest of the name and source of every module in the package."""
    modules = {
        path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8")
        for path in PACKAGE.rglob("*.py")
        # Editors leave files that are no modules, such as .ipynb_checkpoints/loop-checkpoint.py.
        if path.stem.isidentifier()
    }
    return hashlib.sha256(ascii(sorted(modules.items())).encode()).hexdigest()[:16]
