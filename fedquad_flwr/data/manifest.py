"""A CSV manifest: path and label, and optionally site, split and group."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from fedquad_flwr.data.dataset import canonical, some, sorted_names
from fedquad_flwr.data.limits import MAX_IMAGES, check_count
from fedquad_flwr.data.listing import SPLITS, Listing
from fedquad_flwr.errors import FedQuadError

# Headings in lower case, letters only. A patient column counts as the group, or it would leak.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class", "classname"),
    "site": ("site", "siteid"),
    "split": ("split",),
    "group": ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
}
SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # rows; a title or Excel's "sep=;" may come first
NO_VALUE = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "-", "?"}
NO_VALUE |= {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"}
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f]")
POINT_ZERO = re.compile(r"^(-?[0-9]+)[.,]00?$")  # as pandas writes whole numbers

Row = tuple[int, list[str]]  # the line and its cells


def list_manifest(path: Path) -> Listing:
    """Relative paths start at the manifest's folder, and the rows keep their order."""
    try:
        columns, notes = _read_columns(_text(path), str(path.parent))
        for name in columns.keys() & {"label", "site", "group"}:
            _check_spelling(name, columns[name])
        _check_single_labels(columns["label"])
    except FedQuadError as error:
        raise FedQuadError(f"{path}: {error}") from None
    paths = columns["path"]
    splits = columns.get("split", ["train"] * len(paths))
    sites, groups = columns.get("site"), columns.get("group")
    return Listing(lambda: paths, columns["label"], splits, sites, groups, notes=notes)


def _text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32, with any BOM
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FedQuadError(f'line {line} is not UTF-8: save the file as "CSV UTF-8"') from None


def _read_columns(text: str, folder: str) -> tuple[dict[str, list[str]], list[str]]:
    header, rows = _find_header(text)
    places = _places(header)
    columns: dict[str, list[str]] = {name: [] for name in places}
    seen: dict[str, int] = {}
    width = None
    for line, cells in rows:
        if cells == header:  # files joined end to end
            continue
        width = width or len(cells)
        if any(cells[len(header) :]) or len(cells) > max(width, len(header)):
            raise FedQuadError(f"line {line} has more cells than the header: is a quote missing?")
        for name, place in places.items():
            columns[name].append(_value(name, cells[place] if place < len(cells) else "", line))
        columns["path"][-1] = file = _locate(columns["path"][-1], folder)
        if seen.setdefault(file, line) != line:
            raise FedQuadError(
                f"lines {seen[file]} and {line} both list {file}: give each image one row, as"
                " multi-label data is not supported"
            )
        check_count(len(seen), MAX_IMAGES, "images")
    if not seen:
        raise FedQuadError("there are no rows under the header")
    notes = [
        f"The column {header[place]!r} is read as the {name}"
        for name, place in places.items()
        if _key(header[place]) != name
    ]
    if unused := [cell for i, cell in enumerate(header) if cell and i not in places.values()]:
        notes.append(f"Columns that are not used: {some(unused)}")
    return columns, notes


def _find_header(text: str) -> tuple[list[str], Iterator[Row]]:
    """The header is the row that names a path and a label, which also settles the delimiter."""
    for delimiter in DELIMITERS:
        rows = _rows(text, delimiter)
        for _, (_, cells) in zip(range(HEADER_WITHIN), rows, strict=False):
            keys = set(map(_key, cells))
            if keys & set(HEADINGS["path"]) and keys & set(HEADINGS["label"]):
                return cells, rows
    start = text.strip()[:80].splitlines()[:1]
    raise FedQuadError(
        "no header names the columns path and label (optional: site, split, group)."
        + (f" The file starts {start[0]!r}" if start else " The file is empty")
    )


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FedQuadError(f"line {line}: {error}. Is a quote left open?") from None


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _places(header: list[str]) -> dict[str, int]:
    places = {}
    for name, headings in HEADINGS.items():
        found = [i for i, cell in enumerate(header) if _key(cell) in headings]
        found = [i for i in found if _key(header[i]) == name] or found
        if len(found) > 1:
            rivals = some([header[i] for i in found])
            raise FedQuadError(f"the columns {rivals} could each be the {name}: call one {name!r}")
        if found:
            places[name] = found[0]
    return places


def _value(column: str, cell: str, line: int) -> str:
    if cell in NO_VALUE:
        shown = f" (it says {cell!r})" if cell else ""
        raise FedQuadError(f"line {line} has no {column}{shown}: fill it in, or delete the row")
    if CONTROL.search(cell):
        raise FedQuadError(
            f"line {line}: the {column} {cell[:40]!r} holds a line break or a control character."
            " Is a quote left open?"
        )
    if cell.startswith(("'=", "'+", "'-", "'@")):  # as spreadsheets.write_rows guards it
        cell = cell[1:]
    if column == "split":
        if cell.lower() not in SPLITS:
            raise FedQuadError(f"line {line}: the split is {cell!r}, not train, val or test")
        return SPLITS[cell.lower()]
    return cell if column == "path" else _name(cell)


@lru_cache(2**16)
def _name(cell: str) -> str:
    return canonical(POINT_ZERO.sub(r"\1", " ".join(cell.split())))


def _locate(cell: str, folder: str) -> str:
    """A manifest made on Windows or a Mac may spell a path another way than this disk does."""
    path = os.path.join(folder, cell)  # noqa: PTH118 (pathlib takes several times as long)
    if ("\\" in cell or not cell.isascii()) and not Path(path).exists():
        slashed = cell.replace("\\", "/")
        spellings = [Path(folder, unicodedata.normalize(form, slashed)) for form in ("NFC", "NFD")]
        path = str(next(filter(Path.exists, spellings), spellings[0]))
    return os.path.normpath(path)


def _check_spelling(column: str, values: list[str]) -> None:
    """Cat and cat, or 007 and 7, would silently be two classes, sites or patients."""
    first: dict[str, str] = {}
    for value in sorted_names(values):
        if (twin := first.setdefault(_gist(value), value)) != value:
            raise FedQuadError(
                f"is the {column} {twin!r} the same as {value!r}? Spell them alike if so,"
                " and more differently if not"
            )


def _gist(name: str) -> str:
    """What is left of a name without its case, invisible characters and number format."""
    name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    if re.fullmatch(r"[0-9]{1,3}([ ,][0-9]{3})+", name):
        name = re.sub("[ ,]", "", name)
    if re.fullmatch(r"[0-9]{1,15}|[0-9]\.[0-9]+[Ee]\+[0-9]{2}", name):
        return str(float(name))
    return name.casefold() if len(name) > 1 else name  # A and a are two classes of letters


def _check_single_labels(labels: list[str]) -> None:
    names = set(labels)
    for name in sorted(names):
        parts = {part.strip() for part in re.split("[|;,]", name)}
        listed = re.fullmatch(r"\[\s*(['\"].*,.*['\"]|[01.]+([ ,]+[01.]+)+)\s*\]", name)
        if listed or (len(parts) > 1 and parts <= names):
            raise FedQuadError(f"{name!r} is several labels, and multi-label data is not supported")
