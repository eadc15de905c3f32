"""What the commands that use a trained model share."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


def model_parser(
    command: str, description: str | None, paths: str | None
) -> argparse.ArgumentParser:
    """`paths` is what the usage calls the images, if the command takes any."""
    parser = argparse.ArgumentParser(prog=f"fedquad {command}", description=description)
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a model.safetensors")
    parser.add_argument(
        "--backbone", metavar="MODULE.CLASS", help="your own backbone's class, to be imported"
    )
    if paths:
        parser.add_argument(
            "paths", metavar=paths, nargs="+", help="an image, a folder, a manifest or an .npz"
        )
    return parser


def at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


@contextmanager
def standard_output() -> Iterator[TextIO]:
    """UTF-8 in any locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    yield sys.stdout
    sys.stdout.flush()
