"""CSV in which users' text stays text."""

import csv
from collections.abc import Iterable
from typing import TextIO


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write rows as they come. Text that looks like a formula gets a leading apostrophe."""
    csv.writer(file, lineterminator="\n").writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    ):
        return "'" + cell
    return cell
