"""Any kind of table file as rows of text. Which row is the header is decided elsewhere."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedquad_flwr.data.readers import walk
from fedquad_flwr.data.readers.manifests import exchange
from fedquad_flwr.data.readers.manifests.encoding import decode_text
from fedquad_flwr.errors import FedQuadError

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".xltx", ".xltm", ".xlt", ".ots")
TEXTS = (".csv", ".tsv", ".tab", ".txt", ".prn", ".lst", ".list", ".jsonl", ".ndjson", ".json")
EXCHANGE = (".fods", ".xml", ".html", ".htm", ".slk", ".dif")
CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how a zip and an .xls start
DELIMITERS = ",;\t|"
MAX_BYTES = 2**30
# A path with spaces in it ends at its suffix.
PATH_FIRST = re.compile(rf"(?i)(.*?(?:{'|'.join(map(re.escape, walk.SUFFIXES))}))(?:\s+(.*))?")

Row = tuple[int, list[str]]  # the line and its cells
Reading = Callable[[], Iterator[Row]]  # one way to cut a file into cells; it skips empty rows


class NoManifest(FedQuadError):
    """The file lists no images, or no labels. In a folder of several files, that is no mistake."""

    def __init__(self, message: str, lists_images: bool = False) -> None:
        super().__init__(message)
        self.lists_images = lists_images


class Sheet(NamedTuple):
    name: str  # empty unless the file has several sheets
    readings: list[Reading]  # text can be cut into cells in several ways: the likeliest is first
    notes: list[str]


def is_table(path: Path) -> bool:
    """Whether a file that could be an image is a table instead. Some have no suffix."""
    if path.suffix or not path.is_file():
        return path.suffix.lower() in WORKBOOKS + TEXTS + EXCHANGE
    with path.open("rb") as file:
        return b"\0" not in file.read(1024)


def read_sheets(path: Path, names_on_disk: Callable[[], str]) -> list[Sheet]:
    """The content tells the format, since suffixes often mislead."""
    if path.stat().st_size > MAX_BYTES:
        raise FedQuadError(f"it is larger than the limit of {MAX_BYTES >> 30} GiB for a manifest")
    content = path.read_bytes()
    if content.startswith(CONTAINERS):
        grids = _workbook(content)
    elif b"\0" in content[:1024] and json.detect_encoding(content) == "utf-8":
        raise NoManifest("it is neither text nor a workbook: save it as .xlsx or CSV")
    else:
        text, notes = decode_text(content, names_on_disk)
        if re.match(r'\s*(\[\s*)?{\s*"', text):
            return [Sheet("", [partial(_records, text)], notes)]
        if not (grids := exchange.read(text)):
            readings: list[Reading] = [partial(_delimited, text, each) for each in DELIMITERS]
            return [Sheet("", [*readings, partial(_spaced, text)], notes)]
    return [
        Sheet(name if len(grids) > 1 else "", [partial(_numbered, grid)], [])
        for name, grid in grids.items()
    ]


def _workbook(content: bytes) -> dict[str, list[list]]:
    from python_calamine import (
        CalamineError,
        CalamineWorkbook,
        MergedCellsNotSupported,
        SheetTypeEnum,
        SheetVisibleEnum,
    )

    grids = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for about in book.sheets_metadata:
            if about.visible == SheetVisibleEnum.Visible and about.typ == SheetTypeEnum.WorkSheet:
                try:
                    sheet = book.get_sheet_by_name(about.name, load_merged_cells=True)
                    merged = sheet.merged_cell_ranges
                except MergedCellsNotSupported:  # in .ods
                    sheet, merged = book.get_sheet_by_name(about.name, load_merged_cells=False), []
                grids[about.name] = grid = sheet.to_python(skip_empty_area=False)
                for (top, left), (bottom, _) in merged:  # one patient beside several images
                    for row in grid[top + 1 : bottom + 1]:
                        row[left : left + 1] = grid[top][left : left + 1]
    except CalamineError as error:
        raise FedQuadError(
            f"it is damaged, locked or not a workbook ({error}): save it as .xlsx or CSV"
        ) from None
    return {name: grid for name, grid in grids.items() if grid}


def _numbered(grid: Iterable[Iterable[object]]) -> Iterator[Row]:
    for line, row in enumerate(grid, 1):
        if any(cells := list(map(_as_text, row))):
            yield line, cells


def _as_text(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def _delimited(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FedQuadError(f"line {line}: {error}. Is a quote left open?") from None


def _lines(text: str) -> Iterator[str]:
    """One at a time, so that a look at the first few is quick. MS-DOS may end with Ctrl-Z."""
    return (line[0] for line in re.finditer(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n", text.rstrip("\x1a")))


def _spaced(text: str) -> Iterator[Row]:
    """`path label` lists, and columns that are lined up with spaces.

    A single space separates cells only if every line then has the same number of them.
    """
    first = filter(None, map(str.strip, islice(_lines(text), 1000)))
    widths = {len(_cut(line, r"\s+")) for line in first}
    gap = r"\s+" if len(widths) == 1 else r"\s{2,}"
    for number, line in enumerate(map(str.strip, _lines(text)), 1):
        if line:
            yield number, _cut(line, gap)


def _cut(line: str, gap: str) -> list[str]:
    if found := PATH_FIRST.fullmatch(line):
        return re.split(r"\s{2,}", found[1]) + (re.split(gap, found[2]) if found[2] else [])
    cells = re.split(gap, line)
    return cells if len(cells) > 1 else line.split(maxsplit=1)


def _records(text: str) -> Iterator[Row]:
    """JSON Lines, or a JSON list of objects. Their keys are the header."""
    line, records = 0, []
    try:
        if text.lstrip().startswith("["):
            records = list(enumerate(json.loads(text), 1))
        else:
            for line, each in enumerate(_lines(text), 1):
                records += [(line, json.loads(each))] if each.strip() else []
        header = list(dict.fromkeys(key for _, record in records for key in dict.keys(record)))
    except (ValueError, TypeError, RecursionError) as error:
        where = f"line {line}" if line else "it"
        refusal = FedQuadError if records and line else NoManifest
        raise refusal(f"{where} is not a JSON object for each image ({error})") from None
    yield 0, header
    for line, record in records:
        yield line, [_as_text(record.get(key)) for key in header]
