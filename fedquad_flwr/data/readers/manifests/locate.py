"""From a manifest's cells to the image files on this disk."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from fedquad_flwr.data.dataset import canonical, some
from fedquad_flwr.data.readers.split_names import split_in
from fedquad_flwr.data.readers.walk import SUFFIXES, walk_images
from fedquad_flwr.errors import FedQuadError

SAMPLE = 20  # cells that are tried to see how a column names its files


def has_suffix(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def sample(cells: Sequence[str]) -> Sequence[str]:
    return cells[:: max(1, len(cells) // SAMPLE)]


class Finder:
    """Finds images at or under `root`. It searches only if a path doesn't lead straight to one."""

    def __init__(self, root: str) -> None:
        self.root = root
        # Thousands of classes may each have a 1.png, so such names are looked up once.
        self._common: dict[str, tuple[list[str], dict[str, list[str]]]] = {}

    def direct(self, cell: str) -> str:
        """A manifest made on Windows or a Mac may spell a path another way than this disk does."""
        path = os.path.join(self.root, cell)  # noqa: PTH118 (pathlib takes several times as long)
        if ("\\" in cell or not cell.isascii()) and not _is_file(path):
            slashed = os.path.join(self.root, cell.replace("\\", "/"))  # noqa: PTH118
            spellings = [unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")]
            path = next(filter(_is_file, spellings), spellings[0])
        return os.path.normpath(path)

    def names(self) -> str:
        """The paths of all the images, as evidence of how words are spelt."""
        return " ".join(path for paths in self._by_stem.values() for path in paths)

    def leads_to_file(self, cell: str) -> bool:
        return _is_file(self.direct(cell))

    def test_for(self, cells: Iterable[str]) -> Callable[[str], bool]:
        """A test of whether a cell names an image, which searches only if these cells need it."""
        if any(has_suffix(cell) and self.leads_to_file(cell) for cell in cells):
            return self.leads_to_file
        return lambda cell: self.leads_to_file(cell) or bool(self._ending(_parts(cell)[-1:]))

    def locate(self, cells: list[str], hints: Callable[[int], list[str]]) -> tuple[list[str], str]:
        """Each cell's file, and a note if they had to be searched for.

        `hints(i)` are the split, site and label of row i: they choose among files of one name.
        A few missing files are left for decoding to name.
        """
        tried = sample(cells)
        straight = list(map(self.leads_to_file, tried))
        if all(straight) and all(map(has_suffix, cells)):
            return list(map(self.direct, cells)), ""
        skip = 0 if any(straight) else self._foreign_parts(cells)
        if not any(straight) and not any(self._ending(_parts(cell)[skip:]) for cell in tried):
            above = Finder(str(Path(self.root).absolute().parent))  # as for lists/train.txt
            if all(map(above.leads_to_file, tried)):
                return list(map(above.direct, cells)), f"The paths start at {above.root!r}"
            raise self._absent("its images", cells)
        paths, missing, note = [], [], ""
        for i, cell in enumerate(cells):
            if not _is_file(path := self.direct(cell)):
                if found := self._ending(parts := _parts(cell)[skip:]):
                    path = found[0] if len(found) == 1 else self._choose(parts, found, hints(i))
                    note = note or f"Images are found by name: {cell!r} is {path!r}"
                else:
                    missing.append(cell)
            paths.append(path)
        if 2 * len(missing) > len(cells):
            raise self._absent(f"{len(missing):,} of its {len(cells):,} images", missing)
        return paths, note

    def _absent(self, which: str, cells: list[str]) -> FedQuadError:
        return FedQuadError(
            f"{which} are not at or under {self.root}: {some(cells, 3)}. Set data.images to their"
            " folder"
        )

    def _foreign_parts(self, cells: list[str]) -> int:
        """How many leading folders all the paths share that belong to another machine."""
        tried = [_parts(cell) for cell in sample(cells)]
        folders = {tuple(_parts(cell)[:-1]) for cell in cells}
        levels = zip(*folders, strict=False)
        shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
        for skip in range(len(shared) + 1):
            if found := [path for parts in tried for path in self._ending(parts[skip:])]:
                # A split's folder can't be dropped: train/cat/1.png is not test/cat/1.png.
                splits = {split_in(part) for part in _parts(found[0].removeprefix(self.root))[:-1]}
                dropped = split_in(shared[skip - 1]) if skip else None
                return 0 if dropped and splits - {None} and dropped not in splits else skip
        return 0

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in walk_images(self.root, strict=False):
            name = path.rpartition(os.sep)[2]
            found[_loose(name.rpartition(".")[0] if has_suffix(name) else name)].append(path)
        return found

    def _ending(self, parts: list[str]) -> list[str]:
        """The images whose paths end with `parts`, the last of which may lack its suffix."""
        if not parts:
            return []
        *folders, name = parts
        found, by_folder = self._named(name)
        if not folders:
            return found
        wanted = _loose_folder("/".join(["", *folders]))
        found = by_folder.get(wanted.rpartition("/")[2], [])
        return [path for path in found if _folder(path).endswith(wanted)]

    def _named(self, name: str) -> tuple[list[str], dict[str, list[str]]]:
        """The images with this name, and the same by their folder's name."""
        if name in self._common:
            return self._common[name]
        stem, _, suffix = name.rpartition(".") if has_suffix(name) else (name, "", "")
        alike = self._by_stem.get(_loose(stem), [])
        found = [path for path in alike if path.lower().endswith(suffix.lower())]
        if len(found) > 1:
            found = [path for path in found if Path(path).stem == stem] or found
        by_folder = defaultdict(list)
        for path in found:
            by_folder[_folder(path).rpartition("/")[2]].append(path)
        if len(alike) > 2:
            self._common[name] = found, by_folder
        return found, by_folder

    def _choose(self, parts: list[str], found: list[str], hints: list[str]) -> str:
        """The one of several files that a row means: by its folders, or as all are the same."""
        for hint in reversed(hints):  # a short cut, where a hint is the file's own folder
            found = (len(found) > SAMPLE and self._ending([hint, *parts])) or found
        for hint in hints:
            folders = (_parts(path.removeprefix(self.root))[:-1] for path in found)
            fits = [any(hint in (name, split_in(name)) for name in each) for each in folders]
            found = [path for path, fit in zip(found, fits, strict=True) if fit] or found
        if not all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
            raise FedQuadError(
                f"{'/'.join(parts)!r} could be {some(found, 3)}. Set data.images to the right"
                " folder, or write more of each path"
            )
        return found[0]


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib is slower, and raises on a long name)


def _parts(cell: str) -> list[str]:
    return [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]


def _loose(name: str) -> str:
    """Without what copying to Windows, or a spreadsheet's numbers, would change."""
    if number := re.fullmatch(r"0*([0-9]+)(\.0)?", name):
        return number[1]
    return canonical(name).casefold().replace(" ", "_")


_loose_folder = lru_cache(2**16)(_loose)


def _folder(path: str) -> str:
    return _loose_folder(path.rpartition(os.sep)[0])
