"""Manifests: tables with a row for each image, giving its path, label, site, split and group."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.readers.labels import check_labels, check_not_splits, check_spelling
from fedquad_flwr.data.readers.listing import Listing, UnlabelledFile
from fedquad_flwr.data.readers.manifests.beside import group_by_folders, split_by_lists
from fedquad_flwr.data.readers.manifests.columns import Columns, ManifestSettings
from fedquad_flwr.data.readers.manifests.header import read_table
from fedquad_flwr.data.readers.manifests.locate import Finder
from fedquad_flwr.data.readers.manifests.long_form import one_row_each, with_label_columns
from fedquad_flwr.data.readers.manifests.rows import Part, Rows, read_paths, read_rows
from fedquad_flwr.data.readers.manifests.sheets import NoManifest, Sheet, read_sheets
from fedquad_flwr.data.readers.several_labels import LabelLists, separator_note, several_labels
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_in, split_of
from fedquad_flwr.errors import FedQuadError


def list_manifest(path: Path, settings: ManifestSettings) -> Listing:
    """Relative paths start at the manifest's folder, and the rows keep their order."""
    return join(read_parts(path, settings, Finder(settings.images or str(path.parent))))


def listed_paths(path: Path) -> list[str]:
    """The images that a table lists. It needs no labels, and no header."""
    finder, paths = Finder(str(path.parent)), []
    for part in read_parts(path, ManifestSettings(), finder, labelled=False):
        with _blamed(part.name):
            paths += read_paths(part)
    return paths


def read_parts(
    path: Path, settings: ManifestSettings, finder: Finder, labelled: bool = True
) -> list[Part]:
    """The sheets that list images. A workbook's other sheets are passed over."""
    with _blamed(str(path)):
        sheets = read_sheets(path, finder.names)
    parts, refusals = [], []
    for sheet in sheets:
        try:
            parts.append(_part(path, sheet, settings, finder, labelled))
        except NoManifest as error:
            refusals.append(error)
    if not parts:  # the sheet that came nearest to being a manifest tells the most
        empty = NoManifest(f"{path}: the file is empty")
        raise max(refusals, key=lambda error: error.lists_images, default=empty)
    parts[0].columns.notes += [f"Passed over: {error}" for error in refusals if error.lists_images]
    return parts


def _part(
    path: Path, sheet: Sheet, settings: ManifestSettings, finder: Finder, labelled: bool
) -> Part:
    name = f"{path}, sheet {sheet.name!r}" if sheet.name else str(path)
    with _blamed(name):
        table = read_table(sheet, settings.headings("path"), settings.headings("label"), finder)
        columns = Columns(with_label_columns(table, finder), settings)
        columns.notes += sheet.notes
        paths = columns.paths(finder)
        labels = columns.labels() if labelled else []
        if labelled and settings.rules > 1:
            paths, labels = one_row_each(columns, paths, labels)
    split = split_in(sheet.name) or split_in(path.stem) or split_of(path.parent.name)
    return Part(name, path.parent, split, finder, columns, paths, labels)


def join(parts: list[Part]) -> Listing:
    """One listing of one table, or of a table for each split."""
    notes = []
    if len(parts) > 1:
        splits = [part.split for part in parts if part.split]
        if "train" not in splits or len(set(splits)) < len(splits):
            raise FedQuadError(
                f"{some([part.name for part in parts])} each list images. Name one as the data, or"
                " call them train, val and test"
            )
        others = [part.name for part in parts if part.split in (None, UNLABELLED)]
        notes = [f"Passed over, as they are named for no split: {some(others)}"] if others else []
        parts = [part for part in parts if part.name not in others]
    cells: dict[str, list[str]] = {}
    seen: dict[str, tuple[str, int]] = {}
    unlabelled: list[UnlabelledFile] = []
    settings, several = parts[0].columns.settings, _several_labels(parts)
    for part in parts:
        with _blamed(part.name):
            rows, without_label = read_rows(part, len(parts) == 1, several)
            unlabelled += without_label
            _check_once(rows, part.name, seen)
            found = rows.cells
            if cells and (odd := cells.keys() ^ found.keys()):
                role = min(odd)
                raise FedQuadError(
                    f"it and {parts[0].name} must both have a {role} column, or neither: set"
                    f" data.columns.{role}"
                )
        for role, values in found.items():
            cells.setdefault(role, []).extend(values)
        notes += [note for note in part.columns.notes if note not in notes]
    if settings.rules > 1:
        with _blamed(parts[0].name):
            if not several:
                check_spelling("label", cells["label"])
                check_labels(cells["label"], settings.labels)
                notes += separator_note(cells["label"]) if settings.labels == "auto" else []
            for role in sorted(cells.keys() & {"site", "group"}):
                check_spelling(role, cells[role])
            check_not_splits("site", cells.get("site", ()))
    paths, sites, groups = cells["path"], cells.get("site"), cells.get("group")
    labels, splits = cells["label"], cells["split"]
    listing = Listing(lambda: paths, labels, splits, sites, groups, notes=notes, several=several)
    listing.unlabelled = [each for each in dict.fromkeys(unlabelled) if each.path not in seen]
    if several and not groups and settings.named.group is None:
        group_by_folders(listing)
    if several and set(splits) == {"train"} and settings.named.split is None:
        with _blamed(parts[0].name):
            split_by_lists(listing, parts[0].folder)
    return listing


def _several_labels(parts: list[Part]) -> LabelLists | None:
    """Decided for all the tables at once, since a small one may show no image with two labels."""
    settings = parts[0].columns.settings
    if settings.rules == 1:
        return None
    cells = (cell for part in parts for cell in part.labels)
    columns = (name for part in parts for name in part.columns.label_columns)
    with _blamed(parts[0].name):
        return several_labels(cells, settings.labels, columns)


def _check_once(rows: Rows, name: str, seen: dict[str, tuple[str, int]]) -> None:
    """`seen` holds the table and the line of each image so far."""
    for file, line in zip(rows.cells["path"], rows.lines, strict=True):
        table, first = seen.setdefault(file, (name, line))
        if table != name:
            raise FedQuadError(f"line {line} lists {file!r}, and so does line {first} of {table}")
        if first != line:
            raise FedQuadError(
                f"lines {first} and {line} both list {file!r}: give each image one row, or set"
                " data.labels=several if each row is one of its labels"
            )


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    """Start an error's message with the table that it is about."""
    try:
        yield
    except FedQuadError as error:
        error.args = (f"{name}: {error}",)
        raise
