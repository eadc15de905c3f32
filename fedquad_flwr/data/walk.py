"""Finding the image files in a folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from fedquad_flwr.data.dataset import canonical, sorted_names
from fedquad_flwr.errors import FedQuadError

READABLE = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .jp2"
# Images too, so they are reported as unreadable instead of being passed over in silence.
UNREADABLE = ".dcm .dicom .nii .nii.gz .mha .nrrd .svs .heic .heif .jxl .dng .cr2 .nef"
SUFFIXES = tuple(f"{READABLE} {UNREADABLE}".split())
CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
CLUTTER |= {"lost+found", "Thumbs.db", "desktop.ini"}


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


def read_tree(path: str, above: tuple[str, ...] = ()) -> Folder:
    """All that is under `path`."""
    above = _enter(path, above)
    images, paths, strays = _scan(path)
    inside = [read_tree(each, above) for each in paths]
    return Folder(
        path,
        canonical(os.path.basename(path)),  # noqa: PTH119
        images,
        [each for each in inside if each.images or each.folders],
        [each.name for each in inside if not (each.images or each.folders)],
        strays + [stray for each in inside for stray in each.strays],
    )


def walk_images(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images under `path`, in the order of `Folder.all_images`, a folder at a time."""
    above = _enter(path, above)
    images, paths, _ = _scan(path)
    yield from images
    for each in paths:
        yield from walk_images(each, above)


def _scan(path: str) -> tuple[list[str], list[str], list[str]]:
    """The paths of a folder's images, folders and other files, in one order on every machine."""
    images, folders, strays = [], [], []
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in CLUTTER:
                continue
            if entry.is_dir():
                folders.append(entry.path)
            elif entry.name.lower().endswith(SUFFIXES):
                images.append(entry.path)
            elif entry.is_symlink() and not entry.is_file():  # perhaps to a class's folder
                raise FedQuadError(f"{entry.path} is a link that leads nowhere")
            else:
                strays.append(entry.path)
    rank = {name: i for i, name in enumerate(sorted_names(folders))}
    folders.sort(key=lambda folder: (rank[canonical(folder)], folder))
    return sorted(images, key=canonical), folders, sorted(strays)


def _enter(path: str, above: tuple[str, ...]) -> tuple[str, ...]:
    if (real := os.path.realpath(path)) in above:
        raise FedQuadError(f"{path} is a link to a folder that contains it")
    return (*above, real)
