"""Finding the image files in a folder."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fedquad_flwr.config.limits import MAX_IMAGES
from fedquad_flwr.data.dataset import canonical, sorted_names
from fedquad_flwr.data.images.dicom_start import is_dicom
from fedquad_flwr.errors import FedQuadError

READABLE = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .jp2"
READABLE += " .dcm .dicom"
# Images too, so they are reported as unreadable instead of being passed over in silence.
UNREADABLE = ".nii .nii.gz .mha .nrrd .svs .heic .heif .jxl .dng .cr2 .nef"
SUFFIXES = tuple(f"{READABLE} {UNREADABLE}".split())
CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
CLUTTER |= {"lost+found", "Thumbs.db", "desktop.ini"}
DICOM_INDEX = re.compile(r"(?i)DICOMDIR\b")
MAYBE_DICOM = re.compile(r"(?is)[^.]*|.*\.(\d+|ima|dic)")  # such as IM0001, or a UID

MAX_DEPTH = 64
MAX_FILES = 2 * MAX_IMAGES  # an image may have a file of notes beside it
# Within one site or class, links may lead to a folder once for each split. Without a bound, two
# links at each of 30 levels are a billion routes.
MAX_ROUTES = 3


@dataclass
class Folder:
    path: str
    name: str
    images: list[str]  # the paths of those directly in it
    folders: list["Folder"]  # those that hold an image at some depth
    empty: list[str]  # the names of the other folders
    strays: list[str]  # the paths of files that aren't images, at any depth

    def all_images(self) -> list[str]:
        return self.images + [path for each in self.folders for path in each.all_images()]


@dataclass
class _Walk:
    """One pass over a tree, which ends however the tree is linked."""

    root: str
    files: int = 0
    routes: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def enter(self, path: str, above: tuple[str, ...]) -> tuple[str, ...]:
        """The real paths of the folders down to `path`, given those down to its parent."""
        if (real := os.path.realpath(path)) in above:
            raise FedQuadError(f"{path} is a link to a folder that contains it")
        if len(above) > MAX_DEPTH:
            raise FedQuadError(f"{above[1]} has folders nested over {MAX_DEPTH} deep")
        if len(above) > 1:
            self.routes[above[1], real] += 1
            if self.routes[above[1], real] > MAX_ROUTES:
                raise FedQuadError(f"links under {above[1]} lead to {real} again and again")
        return (*above, real)

    def count(self, *found: list[str]) -> None:
        self.files += sum(map(len, found))
        if self.files > MAX_FILES:
            raise FedQuadError(f"{self.root} holds over {MAX_FILES:,} files: is it the right one?")


def read_tree(path: str) -> Folder:
    """All that is under `path`."""
    walk = _Walk(path)

    def read(path: str, above: tuple[str, ...]) -> Folder:
        above = walk.enter(path, above)
        images, paths, strays = scan(path)
        walk.count(images, paths, strays)
        inside = [read(each, above) for each in paths]
        return Folder(
            path,
            canonical(os.path.basename(path)),  # noqa: PTH119
            images,
            [each for each in inside if each.images or each.folders],
            [each.name for each in inside if not (each.images or each.folders)],
            strays + [stray for each in inside for stray in each.strays],
        )

    return read(path, ())


def walk_images(path: str, strict: bool = True) -> Iterator[str]:
    """The images under `path`, in the order of `Folder.all_images`, a folder at a time.

    Unless `strict`, bad links and closed folders are passed over: a search need not mind them.
    """
    walk = _Walk(path)
    waiting: list[tuple[str, tuple[str, ...]]] = [(path, ())]
    while waiting:
        path, above = waiting.pop()
        try:
            above = walk.enter(path, above)
            images, paths, strays = scan(path, strict)
        except (FedQuadError, OSError):
            if strict:
                raise
            continue
        walk.count(images, paths, strays)
        yield from images
        waiting += [(each, above) for each in reversed(paths)]


def scan(path: str, strict: bool = True) -> tuple[list[str], list[str], list[str]]:
    """The paths of a folder's images, folders and other files, in one order on every machine."""
    images, folders, strays = [], [], []
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in CLUTTER:
                continue
            if entry.is_dir():
                folders.append(entry.path)
            elif DICOM_INDEX.match(entry.name):
                continue
            elif entry.name.lower().endswith(SUFFIXES) or _holds_dicom(entry):
                images.append(entry.path)
            elif strict and entry.is_symlink() and not entry.is_file():  # perhaps to a class
                raise FedQuadError(f"{entry.path} is a link that leads nowhere")
            else:
                strays.append(entry.path)
    rank = {name: i for i, name in enumerate(sorted_names(folders))}
    folders.sort(key=lambda folder: (rank[canonical(folder)], folder))
    return sorted(images, key=canonical), folders, sorted(strays)


def _holds_dicom(entry: os.DirEntry[str]) -> bool:
    """Scanners often give their files no suffix, so those are known by their content."""
    if not (MAYBE_DICOM.fullmatch(entry.name) and entry.is_file() and os.access(entry, os.R_OK)):
        return False
    with open(entry, "rb") as file:  # noqa: PTH123 (pathlib takes several times as long)
        return is_dicom(file)
