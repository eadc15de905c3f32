"""What the commands that use a trained model share."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


def model_parser(command: str, description: str | None, paths: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"fedquad {command}", description=description)
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a model.safetensors")
    parser.add_argument(
        "--backbone", metavar="MODULE.CLASS", help="your own backbone's class, to be imported"
    )
    if paths:
        parser.add_argument(
            "paths", metavar="PATH", nargs="+", help="an image, a folder, a manifest or an .npz"
        )
    return parser


@contextmanager
def standard_output() -> Iterator[TextIO]:
    """UTF-8 in any locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    yield sys.stdout
    sys.stdout.flush()
