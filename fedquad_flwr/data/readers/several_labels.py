"""Several labels an image, written in one cell such as `Effusion|Mass`, or as a row of 0 and 1.

An argument called `asked` is `data.labels`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from fedquad_flwr.config.limits import MAX_LABEL_CELLS, MAX_LABELS, check_count
from fedquad_flwr.data.dataset import canonical, some, sorted_names
from fedquad_flwr.data.labels import ABSENT, PRESENT, UNKNOWN
from fedquad_flwr.data.readers.labels import check_spelling, is_missing
from fedquad_flwr.errors import FedQuadError

SEPARATORS = "|;,"  # the first of these that occurs in any cell parts the labels
BETWEEN_WORDS = re.compile(r"\s+and\s+|[\s|;,+&/]+")
LISTED = re.compile(r"""[\[({]\s*((?:(?:'[^']*'|"[^"]*"|\d+)[\s,]*+)*+)[\])}]""")
ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(\d+)""")
BITS = re.compile(r"[\[(]?[01](?:[ ,]+[01]){2,}[\])]?")  # a row of a label matrix
NO_FINDING = re.compile(r"(?i)no[ _-]?findings?|none|\[\s*\]")
# A row of 0 and 1 is written as a cell with these, which no label's name can hold.
_BETWEEN, _UNSURE = "\x1f", "\x1e"
SLIPS = 0.05  # a matrix with fewer rows that aren't one-hot may be a one-hot one with mistakes


@dataclass(frozen=True)
class LabelLists:
    """What the label cells of a listing mean."""

    marks: dict[str, dict[str, int]]  # for each cell, its labels that are PRESENT or UNKNOWN
    columns: tuple[str, ...] = ()  # the labels, if each has a column of its own

    @property
    def unnamed(self) -> int:
        """What holds for a label that only other sites name. Without a column, nobody looked."""
        return UNKNOWN if self.columns else ABSENT

    def matrix(self, cells: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
        """The labels' names, and a row for each cell."""
        rows = {cell: row for row, cell in enumerate(dict.fromkeys(cells))}
        names = sorted_names([*self.columns, *(name for c in rows for name in self.marks[c])])
        check_count(len(names), MAX_LABELS, "labels")
        check_count(len(names) * len(cells), MAX_LABEL_CELLS, "images times labels")
        place = {name: i for i, name in enumerate(names)}
        distinct = np.zeros((len(rows), len(names)), np.int8)
        for cell, row in rows.items():
            for name, value in self.marks[cell].items():
                distinct[row, place[name]] = value
        return names, distinct[np.fromiter(map(rows.__getitem__, cells), np.int64, len(cells))]


class Cells(NamedTuple):
    """A matrix of labels, as a cell for each image."""

    cells: list[str]
    several: bool  # else the matrix is one-hot, and each cell is a class
    notes: list[str]


def from_matrix(
    names: Sequence[str], matrix: np.ndarray, asked: str, where: Callable[[int], str]
) -> Cells:
    """`matrix` holds 1, 0 and -1. `where` says where a row is, for an error."""
    notes = []
    if (matrix == UNKNOWN).any() and not (matrix == ABSENT).any():
        matrix = np.maximum(matrix, ABSENT)
        notes.append("The labels are all 1 or -1, so -1 is read as absent")
    if unsure := np.count_nonzero(matrix == UNKNOWN):
        notes.append(f"{unsure:,} labels are -1 or NA, and are neither learned nor scored")
    odd = np.flatnonzero(((matrix == PRESENT).sum(1) != 1) | (matrix == UNKNOWN).any(1))
    if len(odd) and (asked == "one" or (asked == "auto" and len(odd) < SLIPS * len(matrix))):
        ones = some([*compress(names, matrix[odd[0]] == PRESENT)]) or "no class"
        raise FedQuadError(
            f"{where(odd[0])} has a 1 under {ones}, while {len(matrix) - len(odd):,} of "
            f"{len(matrix):,} rows are one-hot. Give each row one 1 and no -1, or set "
            "data.labels=several if an image may have any number of labels"
        )
    several = bool(len(odd)) or asked in ("several", "words")
    distinct, which = np.unique(matrix, axis=0, return_inverse=True)
    cells = [
        _BETWEEN * several
        + _BETWEEN.join(
            _UNSURE * (mark == UNKNOWN) + names[i] for i, mark in enumerate(row) if mark
        )
        for row in distinct.tolist()
    ]
    return Cells([cells[row] for row in which.tolist()], several, notes)


def several_labels(
    cells: Iterable[str], asked: str, columns: Iterable[str] = ()
) -> LabelLists | None:
    """None if each cell is one class. `columns` are the names that `from_matrix` was given.

    A cell that says that there is no value gets no marks. Only if asked for is a blank no label.
    """
    distinct, columns = set(cells), tuple(columns)
    if columns:
        if not any(_BETWEEN in cell for cell in distinct):
            return None
        parts = {cell: cell.split(_BETWEEN) for cell in distinct}
    else:
        known = {c for c in distinct if not is_missing(c) or NO_FINDING.fullmatch(c)}
        known |= distinct & {""} if asked != "auto" else set()
        separator = next((each for each in SEPARATORS if any(each in c for c in known)), _BETWEEN)
        parts = {cell: _parts(cell, separator, asked) for cell in known}
        if asked == "one" or (asked == "auto" and not _plainly_several(parts, separator)):
            return None
    marks = {
        cell: {
            name: UNKNOWN if each.startswith(_UNSURE) else PRESENT
            for each in listed
            if (name := _name(each))
        }
        for cell, listed in parts.items()
    }
    found = LabelLists(marks, tuple(filter(None, map(_name, columns))))
    _check_names({*found.columns, *(name for each in marks.values() for name in each)})
    return found


def separator_note(classes: Iterable[str]) -> list[str]:
    """For cells that were read as one class each, if they could be lists."""
    doubted = sorted(name for name in set(classes) if "|" in name or ";" in name)
    said = f"Read as one class each: {some(doubted, 3)}. If they are lists, set data.labels=several"
    return [said] if doubted else []


def _parts(cell: str, separator: str, asked: str) -> list[str]:
    if NO_FINDING.fullmatch(cell):
        return []
    if BITS.fullmatch(cell) and asked != "words":
        return [str(i) for i, bit in enumerate(re.findall("[01]", cell)) if bit == "1"]
    if listed := LISTED.fullmatch(cell):
        return ["".join(item) for item in ITEM.findall(listed[1])]
    found = BETWEEN_WORDS.split(cell) if asked == "words" else cell.split(separator)
    return [part.strip() for part in found if part.strip()]


def _plainly_several(parts: dict[str, list[str]], separator: str) -> bool:
    """Whether some cell is a list of names, or joins labels that other cells give alone."""
    alone = {listed[0] for listed in parts.values() if len(listed) == 1}
    enough = 1 if [] in parts.values() else 2  # `No Finding` speaks for several labels, too
    return any(
        (LISTED.fullmatch(cell) and cell[1] in "'\"")
        # A class's name often holds a comma, so there every part must be a label.
        or len(alone.intersection(listed)) >= (len(listed) if separator == "," else enough)
        for cell, listed in parts.items()
        if len(listed) > 1 and not BITS.fullmatch(cell)
    )


def _name(part: str) -> str:
    """Empty for `No Finding`, which is the lack of all labels."""
    name = canonical(" ".join(part.removeprefix(_UNSURE).split()))
    return "" if NO_FINDING.fullmatch(name) else name


def _check_names(names: set[str]) -> None:
    check_spelling("label", names)
    if not names:
        raise FedQuadError("no image has any label")
    if odd := sorted(name for name in names if is_missing(name)):
        raise FedQuadError(f"{odd[0]!r} is among an image's labels: remove it, or rename it")
