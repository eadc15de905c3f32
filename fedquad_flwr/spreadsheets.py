"""CSV in which users' text stays text."""

import csv
from collections.abc import Iterable
from typing import TextIO

from fedquad_flwr.terminal import printable


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write rows as they come. Text that looks like a formula gets a leading apostrophe."""
    if file.isatty():  # a program that reads the rows needs the names as they are
        rows = ([printable(c) if isinstance(c, str) else c for c in row] for row in rows)
    csv.writer(file, lineterminator="\n").writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    ):
        return "'" + cell
    return cell
