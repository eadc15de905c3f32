"""One table's rows: each cell checked and tidied, and each image found."""

import os
import re
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from fedquad_flwr.data.dataset import canonical, some
from fedquad_flwr.data.readers.labels import is_missing
from fedquad_flwr.data.readers.listing import UnlabelledFile
from fedquad_flwr.data.readers.manifests.columns import Columns
from fedquad_flwr.data.readers.manifests.groups import find_groups
from fedquad_flwr.data.readers.manifests.locate import Finder
from fedquad_flwr.data.readers.several_labels import LabelLists
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_of
from fedquad_flwr.data.readers.unlabelled import names_held_out
from fedquad_flwr.errors import FedQuadError

CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f]")
POINT_ZERO = re.compile(r"^(-?[0-9]+)[.,]00?$")  # as pandas writes whole numbers
WAYS_OUT = {
    "label": ". If that is a class, rename it",
    "site": ". To do without sites, set data.columns.site=none",
    "group": ". If such images stand alone, name the column with data.columns.group",
}


@dataclass
class Part:
    """One sheet of one file, with its path and label columns found."""

    name: str
    folder: Path  # of its file
    split: str | None  # what its sheet, file or folder is named for
    finder: Finder
    columns: Columns
    paths: list[str]
    labels: list[str]


class Rows(NamedTuple):
    cells: dict[str, list[str]]  # by role: path, label, split, and perhaps site and group
    lines: list[int]


def read_paths(part: Part) -> list[str]:
    cells = _cleaned("path", part.paths, part.columns.table.lines)
    return part.finder.locate(cells, lambda _: [part.split or ""])[0]


def read_rows(
    part: Part, alone: bool, several: LabelLists | None
) -> tuple[Rows, list[UnlabelledFile]]:
    """The labelled rows, and the other images.

    A table that isn't `alone` holds the split that it is named for.
    """
    columns, rules = part.columns, part.columns.settings.rules
    sites, given = columns.take("site", columns.usual("site")), columns.splits()
    splits = given or ["train" if alone else str(part.split)] * len(part.paths)
    groups = find_groups(columns, part.labels, drawn=alone and not {"val", "test"} & set(splits))
    if groups and columns.named["group"]:  # then an image without one stands alone
        pairs = zip(groups, part.paths, strict=True)
        groups = [f"only {path}" if is_missing(group) else group for group, path in pairs]
    if unused := [columns.table.header[i] for i in columns.free if columns.table.header[i]]:
        columns.notes.append(f"Columns that are not used: {some(unused)}")
    found = {"path": part.paths, "label": part.labels, "split": splits}
    found |= {role: cells for role, cells in (("site", sites), ("group", groups)) if cells}
    rows = Rows(found, columns.table.lines)
    blank = _without_label(rows, part, several) if rules > 1 else [False] * len(rows.lines)
    unlabelled = _unlabelled_files(_chosen(rows, blank), part)
    found, lines = _chosen(rows, [not each for each in blank])
    if not lines:
        return Rows(found, lines), unlabelled
    if several and not columns.label_columns:
        _check_text("label", found["label"], lines)
    cells = {"label": _marked(found.pop("label"), lines, several)} if several else {}
    cells |= {role: _cleaned(role, values, lines, rules) for role, values in found.items()}
    if rules == 1:
        return Rows(cells | {"path": list(map(part.finder.direct, cells["path"]))}, lines), []

    def hints(row: int) -> list[str]:
        split = cells["split"][row] if given else part.split or ""
        return [split, *(cells[role][row] for role in ("site", "label") if role in cells)]

    paths, note = part.finder.locate(cells["path"], hints)
    columns.notes += [note] if note else []
    rows = Rows(cells | {"path": paths}, lines)
    if alone and not given and columns.named["split"] is None:
        rows.cells["split"] = _splits_by_folder(rows, part)
    return rows, unlabelled


def _without_label(rows: Rows, part: Part, several: LabelLists | None) -> list[bool]:
    """The rows that a split or a one-hot column calls unlabelled, and blanks among those to train.

    A blank in a test or val row is a mistake. With several labels, it means none of them.
    """
    apart = {name for name in part.columns.table.header if split_of(name) == UNLABELLED}

    def is_unlabelled(path: str, label: str, split: str) -> bool:
        if label or several or split != "train":
            return split == UNLABELLED or label in apart
        return not names_held_out(re.split(r"[/\\]", path)[:-1])

    return list(map(is_unlabelled, *(rows.cells[role] for role in ("path", "label", "split"))))


def _chosen(rows: Rows, mask: list[bool]) -> Rows:
    cells = {role: list(compress(values, mask)) for role, values in rows.cells.items()}
    return Rows(cells, list(compress(rows.lines, mask)))


def _unlabelled_files(rows: Rows, part: Part) -> list[UnlabelledFile]:
    """Their cells are checked, and their files found, only if they will be used."""
    if not rows.lines or not part.columns.settings.unlabelled:
        return list(map(UnlabelledFile, rows.cells["path"]))
    paths, sites, groups = (
        _cleaned(role, rows.cells[role], rows.lines)
        if role in rows.cells
        else [""] * len(rows.lines)
        for role in ("path", "site", "group")
    )
    paths = part.finder.locate(paths, lambda row: [UNLABELLED, sites[row]])[0]
    return list(map(UnlabelledFile, paths, sites, groups))


def _splits_by_folder(rows: Rows, part: Part) -> list[str]:
    """Without a split column, images in train/ and test/ are still split that way."""
    folders = [path.rpartition(os.sep)[0] for path in rows.cells["path"]]
    shared = len(os.path.commonpath(set(map(os.path.abspath, set(folders)))))
    meanings = {}
    places = list(zip(folders, rows.cells["label"], strict=True))
    for folder, label in set(places):
        names = os.path.abspath(folder)[shared:].split(os.sep)  # noqa: PTH100, PTH206
        named = (split_of(name) for name in names if name != label)
        meanings[folder, label] = next(
            (each for each in named if each not in (None, UNLABELLED)), ""
        )
    if not {"val", "test"} & set(meanings.values()):
        return rows.cells["split"]
    if "" in meanings.values() or "train" not in meanings.values():
        raise FedQuadError(
            "some of its images are in a test or val folder, and no column gives the split. Add"
            " one, or set data.columns.split=none to ignore the folders"
        )
    part.columns.notes.append("The split is read from the images' folders")
    return [str(meanings[place]) for place in places]


def _marked(cells: list[str], lines: list[int], several: LabelLists) -> list[str]:
    """The label cells as they are, if each says which labels its image has."""
    for cell, line in zip(cells, lines, strict=True):
        if cell not in several.marks:
            said = f" (it says {cell!r})" if cell else ", or set data.labels=several for all blanks"
            raise FedQuadError(f"line {line} has no label: write No Finding if it has none{said}")
    return cells


def _check_text(role: str, cells: list[str], lines: list[int]) -> None:
    for cell in filter(CONTROL.search, dict.fromkeys(cells)):
        raise FedQuadError(
            f"line {lines[cells.index(cell)]}: the {role} {cell[:40]!r} holds a line break or"
            " a control character. Is a quote left open?"
        )


def _cleaned(role: str, cells: list[str], lines: list[int], rules: int = 2) -> list[str]:
    """Each distinct cell is checked and tidied once."""
    _check_text(role, cells, lines)
    clean = {}
    for cell in dict.fromkeys(cells):
        if rules > 1 and is_missing(cell):
            said = f" (it says {cell!r})" if cell else ""
            way_out = WAYS_OUT.get(role, "") if cell or role != "label" else ""
            raise FedQuadError(
                f"line {lines[cells.index(cell)]} has no {role}{said}: fill it in, or delete the"
                f" row{way_out}"
            )
        # spreadsheets.write_rows guards a formula with an apostrophe.
        text = cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell
        if role != "path":
            text = canonical(POINT_ZERO.sub(r"\1", " ".join(text.split())))
        clean[cell] = text
    return [clean[cell] for cell in cells]
