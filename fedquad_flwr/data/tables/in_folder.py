"""A folder as the data: is it labelled by its class folders, or by the tables that it holds?"""

import re
from collections import Counter
from pathlib import Path

from fedquad_flwr.config.schema import ColumnsConfig
from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.folders import list_folders
from fedquad_flwr.data.listing import Listing
from fedquad_flwr.data.split_names import split_in, words
from fedquad_flwr.data.tables.columns import Wanted
from fedquad_flwr.data.tables.formats import NoManifest, is_table
from fedquad_flwr.data.tables.locate import Finder
from fedquad_flwr.data.tables.manifest import join, read_parts
from fedquad_flwr.data.tables.rows import Part
from fedquad_flwr.data.walk import Folder, read_tree, scan
from fedquad_flwr.errors import FedQuadError

MOST_TABLES = 20  # more files of one kind in a folder are notes on single images
EXPORTED = ("metadata", "_classes")  # what Hugging Face and Roboflow call theirs
STORAGE = re.compile("images?|imgs?|jpe?g|png|photos|pictures|masks|part|batch|data")


def list_folder(path: str, wanted: Wanted) -> Listing:
    root = read_tree(path)
    tables = _tables(root) if wanted.rules > 1 else []
    if not tables:
        return list_folders(root, wanted.rules)
    asked = wanted.insist and (wanted.named != ColumnsConfig() or wanted.images)
    try:
        by_folders = list_folders(root, wanted.rules)
    except FedQuadError:
        if by_tables := _list_tables(tables, path, wanted):
            return by_tables
        raise
    classes = set(by_folders.labels)
    if asked or len(classes) == 1 or all(any(map(STORAGE.fullmatch, words(c))) for c in classes):
        return _list_tables(tables, path, wanted) or by_folders
    try:
        by_tables = _list_tables(tables, path, wanted)
    except FedQuadError as error:  # class folders need no table
        by_folders.notes.append(f"The classes are the folders. Passed over: {error}")
        return by_folders
    return _better(by_folders, by_tables, tables) if by_tables else by_folders


def _tables(folder: Folder) -> list[Path]:
    """The files that could be tables, in `folder` and in its splits' folders."""
    files = [Path(each) for each in scan(folder.path)[2]] if folder.strays else []
    kinds = Counter(each.suffix for each in files)
    found = [each for each in files if kinds[each.suffix] <= MOST_TABLES and is_table(each)]
    found = [each for each in found if each.is_file() and not each.name.startswith("~$")]
    for inner in folder.folders:
        if split_in(inner.name) or len(folder.folders) == 1:
            found += _tables(inner)
    return found


def _list_tables(tables: list[Path], root: str, wanted: Wanted) -> Listing | None:
    """None if no file lists images: a README doesn't."""
    parts: list[Part] = []
    refusals = []
    finders = {path.parent: Finder(wanted.images or str(path.parent)) for path in tables}
    for path in tables:
        try:
            for part in read_parts(path, wanted, finders[path.parent]):
                if path.parent != Path(root):
                    part.split = part.split or split_in(path.parent.name)
                parts.append(part)
        except NoManifest as error:
            refusals += [error] if error.lists_images else []
    if refusals and not parts:
        raise refusals[0]
    if not parts:
        return None
    listing = join(parts)
    listing.notes.insert(0, f"Labels are read from {some([part.name for part in parts])}")
    listing.notes += [f"Passed over: {error}" for error in refusals]
    return listing


def _better(by_folders: Listing, by_tables: Listing, tables: list[Path]) -> Listing:
    """Where both label the images, the table is used if it knows more. They must not disagree."""
    in_folder = dict(zip(map(str, by_folders.pictures()), by_folders.labels, strict=True))
    paths = list(map(str, by_tables.pictures()))
    if in_folder.keys() - set(paths):
        return by_folders
    pairs = {(in_folder.get(p), label) for p, label in zip(paths, by_tables.labels, strict=True)}
    if len(pairs) == len(set(by_folders.labels)) == len(set(by_tables.labels)):
        split_alike = set(by_tables.splits) == set(by_folders.splits)
        if set(by_folders.splits) != {"train"} and not split_alike:
            return by_folders
        knows_more = by_tables.groups or by_tables.sites or not split_alike
        return by_tables if knows_more and (by_tables.sites or not by_folders.sites) else by_folders
    if any(path.stem in EXPORTED for path in tables):
        return by_tables
    raise FedQuadError(
        f"the class folders and {some(list(map(str, tables)))} give the images different labels."
        " Name the table as the data, or move it away"
    )
