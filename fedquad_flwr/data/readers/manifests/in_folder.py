"""A folder as the data: is it labelled by its class folders, or by the tables that it holds?"""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.readers.folders import LAYOUTS, list_folders
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.readers.manifests.columns import ManifestSettings, NeedsManifest
from fedquad_flwr.data.readers.manifests.locate import Finder
from fedquad_flwr.data.readers.manifests.manifest import join, read_parts
from fedquad_flwr.data.readers.manifests.rows import Part
from fedquad_flwr.data.readers.manifests.sheets import NoManifest, is_table
from fedquad_flwr.data.readers.split_names import split_in, words
from fedquad_flwr.data.readers.unlabelled import in_folders
from fedquad_flwr.data.readers.walk import Folder, read_tree, scan
from fedquad_flwr.errors import FedQuadError

MOST_TABLES = 20  # more files of one kind in a folder are notes on single images
EXPORTED = ("metadata", "_classes")  # what Hugging Face and Roboflow call theirs
STORAGE = re.compile("images?|imgs?|jpe?g|png|photos|pictures|masks|part|batch|data")
LABEL_FOLDER = re.compile("(?i)annotations?|labels?|meta(data)?|(image_)?lists?|splits?|csvs?")
NO_TABLE = re.compile(r"(?i)readme|licen[cs]e|~\$")  # Excel's lock files start with ~$


class Candidate(NamedTuple):
    path: Path
    split: str | None  # what its folder is named for
    finder: Finder


def list_folder(path: str, settings: ManifestSettings) -> Listing:
    root = read_tree(path)
    listing = _list_labelled(root, path, settings)
    listing = in_folders(root, listing) if settings.rules > 1 else listing
    if not listing.labels and not listing.unlabelled:
        raise FedQuadError(f"{path} has no images in class folders: use {LAYOUTS}")
    return listing


def _list_labelled(root: Folder, path: str, settings: ManifestSettings) -> Listing:
    tables = _tables(root, None, settings) if settings.rules > 1 else []
    if settings.need_manifest():
        if by_tables := _list_tables(tables, settings):
            return by_tables
        raise NeedsManifest(f"{path} holds no manifest, which data.columns and data.images are for")
    try:
        by_folders = list_folders(root, settings.rules)
    except FedQuadError:
        if by_tables := _list_tables(tables, settings):
            return by_tables
        raise
    classes = set(by_folders.labels)
    if len(classes) == 1 or all(any(map(STORAGE.fullmatch, words(name))) for name in classes):
        return _list_tables(tables, settings) or by_folders
    try:
        by_tables = _list_tables(tables, settings)
    except FedQuadError as error:  # class folders need no table
        by_folders.notes.append(f"The classes are the folders. Passed over: {error}")
        return by_folders
    if not by_tables:
        return by_folders
    return _better(by_folders, by_tables, [table.path for table in tables])


def _tables(folder: Folder, split: str | None, settings: ManifestSettings) -> list[Candidate]:
    """The files that could be tables: in `folder`, in its labels' folder and in its splits'."""
    if not folder.strays:
        return []
    finder, found = Finder(settings.images or folder.path), []
    for name in ("", *filter(LABEL_FOLDER.fullmatch, folder.empty)):
        files = scan(str(Path(folder.path, name)))[2]
        kinds = Counter(file.rpartition(".")[2] for file in files)
        for path in (Path(file) for file in files if kinds[file.rpartition(".")[2]] <= MOST_TABLES):
            if not NO_TABLE.match(path.name) and path.is_file() and is_table(path):
                found.append(Candidate(path, split, finder))
    for inner in folder.folders:
        if split_in(inner.name) or len(folder.folders) == 1:
            found += _tables(inner, split_in(inner.name) or split, settings)
    return found


def _list_tables(tables: list[Candidate], settings: ManifestSettings) -> Listing | None:
    """None if no file lists images."""
    parts: list[Part] = []
    refusals = []
    for path, split, finder in tables:
        try:
            for part in read_parts(path, settings, finder):
                parts.append(replace(part, split=part.split or split))
        except NoManifest as error:
            refusals += [error] if error.lists_images else []
    if refusals and not parts:
        raise refusals[0]
    if not parts:
        return None
    listing = join(parts)
    listing.notes.insert(0, f"Tables found: {some([part.name for part in parts])}")
    listing.notes += [f"Passed over: {error}" for error in refusals]
    return listing


def _better(by_folders: Listing, by_tables: Listing, tables: list[Path]) -> Listing:
    """Where both label the images, the table is used if it knows more. They must not disagree."""
    blank = {each.path for each in by_tables.unlabelled}
    in_folder = dict(zip(map(str, by_folders.pictures()), by_folders.labels, strict=True))
    paths = list(map(str, by_tables.pictures()))
    if 2 * (unlisted := len(in_folder.keys() - set(paths) - blank)) >= len(in_folder):
        return by_folders
    pairs = {(in_folder.get(p), label) for p, label in zip(paths, by_tables.labels, strict=True)}
    if len(pairs) == len(set(by_folders.labels)) == len(set(by_tables.labels)):
        split_alike = set(by_tables.splits) == set(by_folders.splits)
        if unlisted or (set(by_folders.splits) != {"train"} and not split_alike):
            return by_folders
        knows_more = by_tables.groups or by_tables.sites or not split_alike
        return by_tables if knows_more and (by_tables.sites or not by_folders.sites) else by_folders
    if any(path.stem in EXPORTED for path in tables):
        return by_tables
    raise FedQuadError(
        f"the class folders and {some(list(map(str, tables)))} give the images different labels."
        " Name the table as the data, or move it away"
    )
