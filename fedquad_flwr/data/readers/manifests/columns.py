"""Which of a table's columns hold the path, the label, the site and the split."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedquad_flwr.config.schema import ColumnsConfig, DataConfig
from fedquad_flwr.data.dataset import canonical, some
from fedquad_flwr.data.labels import UNKNOWN
from fedquad_flwr.data.readers.labels import is_missing
from fedquad_flwr.data.readers.manifests.header import Table, key
from fedquad_flwr.data.readers.manifests.locate import Finder, has_suffix, sample
from fedquad_flwr.data.readers.manifests.sheets import NoManifest
from fedquad_flwr.data.readers.several_labels import from_matrix
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_of, splits_of, words
from fedquad_flwr.errors import FedQuadError

# Headings in lower case, without punctuation. These settle a column's role.
USUAL = {
    "path": {"path", "filepath", "imagepath", "filename", "file", "image"},
    "label": {"label", "labels", "class", "classname"},
    "site": {"site", "siteid"},
    "split": {"split"},
    "group": {"group", "groupid", "patient", "patientid", "subject", "subjectid"},
}
# These count only where no usual heading is there.
LIKELY = {
    "path": {"imageid", "imagename", "imagefile", "img", "imgid", "imgpath", "imgname", "id"},
    "label": {"target", "category", "diagnosis", "dx", "classid", "classlabel", "labelname"},
    "split": {"set", "subset", "partition", "datasplit", "splits", "traintest", "traintestsplit"},
}
LIKELY["path"] |= {"imageindex", "idcode", "fname", "filenames", "paths", "images"}
LIKELY["split"] |= {"dataset", "phase", "usage", "use"}
FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "": False}
FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}
TYPOS = 0.1  # a column of 0 and 1 may have this share of other cells, and still be meant as a label
FINDINGS = {"findinglabels", "findinglabel", "findings", "finding", "tags"}  # the last resort
NO_LABELS = {"sex", "gender", "fold", "kfold", *USUAL["site"], *USUAL["split"], *USUAL["group"]}
MOST_SPLITS = 1000  # distinct cells, as in train_0, train_1...


class NeedsManifest(FedQuadError):
    """`data.columns` or `data.images` is set, but the data has no manifest."""


@dataclass(frozen=True)
class ManifestSettings:
    """How the user asks for manifests to be read."""

    named: ColumnsConfig = field(default_factory=ColumnsConfig)
    images: str | None = None
    rules: int = 2
    strict: bool = True  # a named column that a table lacks is a mistake
    labels: str = "auto"  # data.labels
    unlabelled: bool = False  # data.unlabelled

    @classmethod
    def of(cls, cfg: DataConfig) -> "ManifestSettings":
        images = cfg.images and str(Path(cfg.images).expanduser().resolve())
        labels = cfg.labels if cfg.rules > 1 else "one"
        return cls(cfg.columns, images, cfg.rules, labels=labels, unlabelled=cfg.unlabelled)

    def need_manifest(self) -> bool:
        """Whether a setting is given that only a manifest can use."""
        names = {str(name).lower() for name in vars(self.named).values() if name is not None}
        return self.strict and bool(self.images or names - {"none"})

    def headings(self, role: str) -> set[str]:
        name = getattr(self.named, role)
        likely = LIKELY[role] if self.rules > 1 else set()
        likely = likely | FINDINGS if likely and role == "label" else likely
        return USUAL[role] | likely | ({key(str(name))} if name else set())


class Columns:
    """Gives each role its column, and keeps track of those that are left."""

    def __init__(self, table: Table, settings: ManifestSettings) -> None:
        self.table, self.settings = table, settings
        self.notes: list[str] = []
        self.label_columns: list[str] = []  # the headings, if each label has a column of 0 and 1
        self.named = {role: self._named(role) for role in USUAL}  # [] says that there is none
        taken = {i for places in self.named.values() for i in places or ()}
        self.free = [i for i in range(len(table.header)) if i not in taken]

    def _named(self, role: str) -> list[int] | None:
        if (name := getattr(self.settings.named, role)) is None:
            return None
        header, name = self.table.header, canonical(str(name))
        if name.lower() == "none":
            return []
        found = self._called(name)
        if role == "label" and not found:  # a column for each label, as in Edema|Mass
            each = [self._called(part.strip()) for part in name.split("|")]
            if all(len(places) == 1 for places in each):
                return sorted({place for (place,) in each})
        if len(found) != 1 and self.settings.strict:
            message = f"data.columns.{role}={name!r} must be one of the columns {some(header, 30)}"
            if role in ("path", "label"):  # a table of test images may have no labels
                raise NoManifest(message, lists_images=True)
            raise FedQuadError(message)
        return found if len(found) == 1 else None

    def _called(self, name: str) -> list[int]:
        header = list(map(canonical, self.table.header))
        found = [i for i, cell in enumerate(header) if cell == name]
        return found or [i for i, cell in enumerate(header) if key(cell) == key(name)]

    def headed(self, keys: set[str]) -> list[int]:
        return [i for i in self.free if key(self.table.header[i]) in keys]

    def usual(self, role: str) -> list[int]:
        """The column that the user named, or else those with the role's usual headings."""
        named = self.named[role]
        return (self.headed({role}) or self.headed(USUAL[role])) if named is None else named

    def take(self, role: str, found: list[int]) -> list[str] | None:
        """The cells of the column in `found`. Several will do if they say the same."""
        if not found:
            return None
        header, columns = self.table.header, self.table.columns
        if any(columns[i] != columns[found[0]] for i in found[1:]):
            raise FedQuadError(
                f"the columns {some([header[i] for i in found])} could each be the {role}: name one"
                f" with data.columns.{role}"
            )
        self.free = [i for i in self.free if i not in found]
        if key(header[found[0]]) != role:
            self.notes.append(f"The column {header[found[0]]!r} is read as the {role}")
        return columns[found[0]]

    def paths(self, finder: Finder) -> list[str]:
        """By the heading, or else the column that names the most images on disk."""
        found, columns = self.usual("path"), self.table.columns
        if len(found) != 1 and self.named["path"] is None:
            is_image = finder.test_for(columns[i][0] for i in found or self.free)

            def evidence(i: int) -> tuple[bool, bool, bool, bool, int]:
                cells = sample(columns[i])
                known = {cell for cell in cells if is_image(cell)}
                return (
                    2 * len(known) > len(cells),
                    any(map(has_suffix, cells)),
                    key(self.table.header[i]) in LIKELY["path"],
                    len(known) == len(cells),
                    sum("/" in cell for cell in known),
                )

            scores = {i: evidence(i) for i in found or self.free if self.table.header[i]}
            best = max(scores.values(), default=(False,))
            found = [i for i, score in scores.items() if score == best and any(score)] or found
        if (cells := self.take("path", found)) is None:
            raise NoManifest(self._which("path"))
        return cells

    def labels(self) -> list[str]:
        found = self.usual("label")
        if len(self.named["label"] or ()) > 1:
            return self._from_columns(found)
        if not found and self.named["label"] is None:
            flags = [i for i in self.free if self._flags(i) and self.table.header[i]]
            found = [i for i in self.headed(LIKELY["label"]) if not self._one_hot(flags, i)]
            fewest = 2 if self.table.headed else 3
            if not found and len(places := self._label_columns(flags)) >= fewest:
                return self._from_columns(places)
            found = found or self.headed(FINDINGS)
            if not self.table.headed:
                found = [i for i in self.free if not self._speaks_of_splits(i)] or self.free
        if (cells := self.take("label", found)) is None:
            raise NoManifest(self._which("label"), lists_images=True)
        if not any(cells) and not self.settings.unlabelled:
            raise NoManifest(f"line {self.table.lines[0]} has no label, nor has any other", True)
        return cells

    def _flags(self, i: int) -> bool:
        cells = self.table.columns[i]
        return any(cells) and all(cell.lower() in FLAGS for cell in set(cells))

    def _set_in(self, places: list[int]) -> list[list[int]]:
        """For each row, which of these columns of 0 and 1 have a 1."""
        rows = zip(*(self.table.columns[i] for i in places), strict=True)
        return [[i for i, c in zip(places, row, strict=True) if FLAGS[c.lower()]] for row in rows]

    def _one_hot(self, places: list[int], among: int) -> bool:
        several = among in places and len(places) > 1
        return several and all(len(row) == 1 for row in self._set_in(places))

    def _label_columns(self, flags: list[int]) -> list[int]:
        """Those of `flags` that are one-hot, or else all columns of 0, 1, -1 and blanks."""
        header, columns = self.table.header, self.table.columns
        others = [i for i in flags if not _flagged_split(header[i])]  # is_train may be among them
        for places in (flags, others):
            if places and self._one_hot(places, places[0]):
                return places
        return [
            i
            for i in self.free
            if header[i] and not _flagged_split(header[i]) and key(header[i]) not in NO_LABELS
            if _holds_marks(columns[i])
        ]

    def _from_columns(self, places: list[int]) -> list[str]:
        table, matrix = self.table, np.empty((len(self.table.lines), len(places)), np.int8)
        for place, i in enumerate(places):
            marks = {cell: mark_of(cell) for cell in set(table.columns[i])}
            if odd := [cell for cell, mark in marks.items() if mark is None]:
                line = table.lines[table.columns[i].index(min(odd))]
                raise FedQuadError(
                    f"line {line} has {min(odd)!r} under {table.header[i]!r}, not 1, 0 or -1."
                    " Correct it, or name the labels' columns as in 'data.columns.label=\"a|b\"'"
                )
            matrix[:, place] = np.array([marks[cell] for cell in table.columns[i]])
        names = self.label_columns = [table.header[i] for i in places]
        found = from_matrix(names, matrix, self.settings.labels, lambda i: f"line {table.lines[i]}")
        self.free = [i for i in self.free if i not in places]
        kind = "labels, of which an image may have several" if found.several else "one-hot labels"
        self.notes += [f"Read as {kind}: {some(names)}", *found.notes]
        if found.several and any("" in table.columns[i] for i in places):
            self.notes.append("A blank under a label is read as absent")
        return found.cells

    def splits(self) -> list[str] | None:
        """Each row's split. A column of train and test is the split, whatever its heading."""
        found, header, columns = self.split_columns(), self.table.header, self.table.columns
        for i in found:
            columns[i] = self._as_splits(header[i], columns[i])
        return self.take("split", found)

    def split_columns(self) -> list[int]:
        found = self.usual("split")
        if not found and self.named["split"] is None and self.settings.rules > 1:
            return [i for i in self.free if self._speaks_of_splits(i)]
        return found

    def _speaks_of_splits(self, i: int) -> bool:
        heading, cells = self.table.header[i], set(self.table.columns[i])
        if len(cells) > MOST_SPLITS:
            return False
        if _flagged_split(heading) and self._flags(i):
            return True
        said = set(splits_of(sorted(cells)) or map(split_of, cells)) - {None, UNLABELLED}
        coded = 1 < len(cells) <= 3 and all(len(cell) <= 2 for cell in cells)  # 0, 1 and 2, say
        if key(heading) in LIKELY["split"]:
            return bool(said) or coded
        if len(said) > 1 or (said == {"train"} and len(cells) == 1):
            return True
        # One split's name among a few values makes it the split, so that `_as_splits` asks about
        # the others. But "train" may be a vehicle, and "valid" the opposite of "invalid".
        ordinary = {"train", "invalid"} & set(map(str.lower, cells)) and "" not in cells
        return bool(said) and 1 < len(cells) <= 3 and not ordinary

    def _as_splits(self, heading: str, cells: list[str]) -> list[str]:
        names = sorted(set(cells))
        flagged = _flagged_split(heading)
        if flagged and all(name.lower() in FLAGS for name in names):
            other = "test" if flagged == "train" else "train"
            return [flagged if FLAGS[cell.lower()] else other for cell in cells]
        meanings = dict(zip(names, splits_of(names) or map(split_of, names), strict=True))
        splits = [meanings[cell] or "" for cell in cells]
        if "" in splits:
            row = splits.index("")
            said = (
                "missing" if is_missing(cells[row]) else f"{cells[row]!r}, not train, val or test"
            )
            raise FedQuadError(
                f"line {self.table.lines[row]}: the split is {said}. If the column {heading!r} is"
                " not the split, set data.columns.split to the one that is, or to none"
            )
        return splits

    def _which(self, role: str) -> str:
        return (
            f"none of the columns {some(self.table.header, 30)} is known to hold the {role}: name"
            f" it with data.columns.{role}"
        )


def mark_of(cell: str) -> int | None:
    """What a cell under a label's heading says, if anything. A blank is absent, and NA unknown."""
    if cell.lower() in FLAGS:
        return int(FLAGS[cell.lower()])
    with suppress(ValueError):
        if (number := float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))) in (-1, 0, 1):
            return int(number)
    return UNKNOWN if is_missing(cell) and any(map(str.isalpha, cell)) else None


def _holds_marks(cells: list[str]) -> bool:
    filled = {cell: count for cell, count in Counter(cells).items() if not is_missing(cell)}
    odd = sum(count for cell, count in filled.items() if mark_of(cell) is None)
    return bool(filled) and odd <= TYPOS * sum(filled.values())


def _flagged_split(heading: str) -> str | None:
    """The split that a column of 0 and 1 marks, as is_valid or is_training_image do."""
    split = split_of("".join(word for word in words(heading) if word not in ("is", "in", "for")))
    return None if split == UNLABELLED else split
