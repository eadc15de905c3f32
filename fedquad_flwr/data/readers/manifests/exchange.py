"""The formats in which spreadsheets export cells as marked-up text, which calamine doesn't read.

They are HTML, Excel's XML Spreadsheet, flat OpenDocument, SYLK and DIF.
"""

import re
from collections import defaultdict
from html.parser import HTMLParser

from fedquad_flwr.errors import FedQuadError

Grid = list[list[str]]
MAX_COLUMNS = 16_384  # Excel's


def read(text: str) -> dict[str, Grid]:
    """The sheets by name, or none if `text` is in another format."""
    if re.match(r"(?i)\s*<(\?xml|!doctype|html|table)", text):
        parser = _Markup()
        parser.feed(text)
        return {name: grid for name, grid in parser.sheets.items() if any(map(any, grid))}
    if text.startswith("ID;P") and re.search(r"(?m)^C;[XY]\d", text):
        return {"": _sylk(text)}
    if re.match(r"TABLE\r?\n0,1\r?\n", text):
        return {"": _dif(text)}
    return {}


def _put(row: list[str], column: int, value: str) -> None:
    if column >= MAX_COLUMNS:
        raise FedQuadError(f"it has over {MAX_COLUMNS:,} columns")
    row += [""] * (column + 1 - len(row))
    row[column] = value


class _Markup(HTMLParser):
    """The three kinds of markup differ only in their names for a sheet, a row and a cell."""

    CELLS = ("td", "th", "cell", "table-cell", "covered-table-cell")
    REMARKS = ("comment", "annotation")

    def __init__(self) -> None:
        super().__init__()
        self.sheets: dict[str, Grid] = {}
        self.grid: Grid = []
        self.name = ""
        self.column, self.repeats, self.span = 0, 1, 1
        self.text: list[str] | None = None  # of the open cell
        self.in_remark = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        tag = tag.rpartition(":")[2]
        about = {key.rpartition(":")[2]: value or "" for key, value in attrs}

        def number(key: str, default: int) -> int:
            return int(about[key]) if about.get(key, "").isdecimal() else default

        self.in_remark |= tag in self.REMARKS
        if tag in ("worksheet", "table"):
            self.name = about.get("name", self.name)
        if tag == "table":
            self.grid = self.sheets.setdefault(self.name or f"table {len(self.sheets) + 1}", [])
        elif tag in ("tr", "row", "table-row"):
            self.grid.append([])
            self.column = 0
        elif tag in self.CELLS and self.grid:
            self.text, self.column = [], number("index", self.column + 1) - 1
            self.repeats = number("number-columns-repeated", 1)
            self.span = number("colspan", 1 + number("mergeacross", 0))
        elif tag == "s":
            self.handle_data(" ")

    def handle_data(self, data: str) -> None:
        if self.text is not None and not self.in_remark:
            self.text.append(data)

    def handle_endtag(self, tag: str) -> None:
        tag = tag.rpartition(":")[2]
        self.in_remark &= tag not in self.REMARKS
        if tag in self.CELLS and self.text is not None and self.grid:
            if value := " ".join("".join(self.text).split()):
                for i in range(self.repeats):
                    _put(self.grid[-1], self.column + i, value)
            self.text, self.column = None, self.column + self.repeats * self.span


def _sylk(text: str) -> Grid:
    """`C;X2;Y1;K"cat"` is a cell. X and Y stay until a record changes them, and ;; is a ;."""
    rows: dict[int, list[str]] = defaultdict(list)
    at = {"X": 1, "Y": 1}
    for record in re.findall(r"(?m)^[CF];(.*?)\r?$", text):
        fields = {each[0]: each[1:] for each in re.findall("(?:[^;]|;;)+", record)}
        at |= {key: int(fields[key]) for key in at if fields.get(key, "").isdecimal()}
        if "\x1b" in fields.get("K", ""):
            raise FedQuadError("its accents are SYLK escape codes: save it as .xlsx or CSV")
        if "K" in fields:
            _put(rows[at["Y"]], at["X"] - 1, fields["K"].replace(";;", ";").strip('"'))
    return [rows[y] for y in sorted(rows)]


def _dif(text: str) -> Grid:
    """A value is two lines: its type with any number, and then any text. BOT starts a row."""
    grid: Grid = [[]]
    lines = re.split(r"\r?\n", re.split(r"(?m)^DATA\r?\n", text, maxsplit=1)[-1])
    for first, second in zip(lines[2::2], lines[3::2], strict=False):
        kind, _, number = first.partition(",")
        if kind == "-1":
            grid.append([])
        elif kind == "0":
            grid[-1].append(number if second == "V" else second)
        else:
            grid[-1].append(second[1:-1].replace('""', '"'))
    return grid[1:]
