"""Telling whether two processes run the same code."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


@cache
def fingerprint(*parts: str) -> str:
    """A digest of the source of these subpackages."""
    digest = hashlib.sha256()
    for part in parts:
        for path in sorted((PACKAGE / part).rglob("*.py")):
            digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()[:16]
