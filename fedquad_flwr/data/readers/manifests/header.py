"""A sheet's rows as a table: how its lines are cut, and which row is the header, if any."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from fedquad_flwr.config.limits import MAX_IMAGES, check_count
from fedquad_flwr.data.readers.manifests.locate import Finder, has_suffix
from fedquad_flwr.data.readers.manifests.sheets import NoManifest, Reading, Row, Sheet
from fedquad_flwr.errors import FedQuadError

HEADER_WITHIN = 20  # rows; a title or Excel's "sep=;" may come first


@dataclass
class Table:
    header: list[str]  # "1", "2" and so on if the file has none
    lines: list[int]  # where each row is in the file
    columns: list[list[str]]
    headed: bool


def key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def read_table(sheet: Sheet, paths: set[str], labels: set[str], finder: Finder) -> Table:
    """`paths` and `labels` are the keys of the headings that those two columns may have."""
    heads: list[tuple[Reading, list[Row]]] = []
    for rows in sheet.readings:
        head: list[Row] = []
        try:
            head += islice(rows(), HEADER_WITHIN + 5)
        except FedQuadError:
            if len(sheet.readings) == 1:
                raise
        for at, (_, cells) in enumerate(head[:HEADER_WITHIN]):
            keys = set(map(key, cells))
            if keys & paths and keys & labels and len(cells) > 1:
                return _filled(rows, at + 1, cells)
        heads.append((rows, head))

    # With unusual headings or none, the rows start where the images do.
    on_disk = finder.test_for(cell for _, head in heads for _, row in head for cell in row)

    def is_image(cell: str) -> bool:
        return has_suffix(cell) or on_disk(cell)

    def evidence(head: list[Row]) -> tuple[int, int, int, bool]:
        cells = [row for _, row in head]
        return (
            sum(any(map(on_disk, row)) for row in cells),
            sum(any(map(has_suffix, row)) for row in cells),
            min(len(cells[-1]), 2) if cells else 0,
            any(paths & set(map(key, row)) for row in cells),
        )

    rows, head = max(heads, key=lambda each: evidence(each[1]))
    for at, (_, cells) in enumerate(head):
        below = [row for _, row in head[at + 1 :]]
        if paths & set(map(key, cells)) and not any(map(has_suffix, cells)):
            if not below or _width(cells) > 1 or _width(below[0]) == 1:  # else it is a title
                return _filled(rows, at + 1, cells)
            continue
        for place in (i for i, cell in enumerate(cells) if is_image(cell)):
            # Prose may mention an image, but not on most of its lines.
            if 2 * sum(any(map(is_image, row[place : place + 1])) for row in below) >= len(below):
                return _from_first_image(rows, head, at, place)
    with suppress(StopIteration):
        start = ",".join(next(sheet.readings[0]())[1])[:80]
        raise NoManifest(
            f"no column names images at or under {finder.root}: set data.columns.path, or"
            f" data.images. The file starts {start!r}"
        )
    raise NoManifest("the file is empty")


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _from_first_image(rows: Reading, head: list[Row], at: int, place: int) -> Table:
    """The row above the first image is the header, unless it is a title or a missing image."""
    while at:
        above = head[at - 1][1]
        if len(above) <= place or _width(above) < min(_width(head[at][1]), 2):
            break
        unlike = has_suffix(head[at][1][place]) and not has_suffix(above[place])
        if unlike or not re.search("[0-9]", above[place]):
            return _filled(rows, at, above)
        at -= 1
    return _filled(rows, at, None)


def _filled(rows: Reading, start: int, header: list[str] | None) -> Table:
    table = Table(header or [], [], [], header is not None)
    kept: list[str] = []  # row after row
    width = 0
    for line, cells in islice(rows(), start, None):
        if cells == header:  # files joined end to end
            continue
        if not kept:
            table.header = header or [str(i + 1) for i in range(len(cells))]
            width = max(len(cells), len(table.header))
        if len(cells) != len(table.header):
            if len(cells) > width or any(cells[len(table.header) :]):
                first = "header" if header else "first row"
                raise FedQuadError(
                    f"line {line} has more cells than the {first}: is a quote missing?"
                )
            cells = (cells + [""] * width)[: len(table.header)]
        table.lines.append(line)
        kept += map(sys.intern, cells)
        check_count(len(table.lines), MAX_IMAGES, "images")
    if not kept:
        raise NoManifest("there are no rows under the header")
    table.columns = [kept[i :: len(table.header)] for i in range(len(table.header))]
    return table
