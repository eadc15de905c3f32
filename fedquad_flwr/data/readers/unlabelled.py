"""The images of a source that have no label: which may be trained on, and what is said of them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from fedquad_flwr.data.dataset import canonical, some
from fedquad_flwr.data.readers.listing import Listing, UnlabelledFile
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_in, split_of
from fedquad_flwr.data.readers.walk import Folder
from fedquad_flwr.errors import FedQuadError

# Other folders that are set apart, such as predictions/ or unsorted/, aren't offered for training.
_OFFERED = re.compile("(?i)label|annotated")


def in_folders(root: Folder, listing: Listing) -> Listing:
    """The listing with the images of `unlabelled/` folders that it doesn't have already."""
    listed = {*map(str, listing.pictures()), *(each.path for each in listing.unlabelled)}
    found, left_out = list(listing.unlabelled), list[str]()
    for names, folder in _set_apart(root, ()):
        paths = [path for path in folder.all_images() if path not in listed]
        placed = listing.sites is None or (names and not split_in(names[0]))
        if _OFFERED.search(folder.name) and placed and not names_held_out(names):
            site = "" if listing.sites is None else canonical(names[0])
            found += [UnlabelledFile(path, site) for path in paths]
        else:
            left_out += paths
    notes = [_left_out(left_out)] if left_out else []
    return replace(listing, unlabelled=found, notes=listing.notes + notes)


def names_held_out(folders: Iterable[str]) -> bool:
    """Whether one of these folders is a test or a val split."""
    return not {"test", "val"}.isdisjoint(map(split_of, folders))


def as_asked(listing: Listing, wanted: bool, source: str) -> Listing:
    """The listing as `data.unlabelled` has it: without such images, unless they are `wanted`."""
    if not listing.unlabelled or (wanted and not listing.several):
        return listing
    if not listing.labels:
        raise NoLabels(
            f"{source}: all its images are unlabelled. Only a method that can use such images, "
            "such as fedquad_semi, reads them: it sets data.unlabelled=true"
        )
    note = _left_out([each.path for each in listing.unlabelled])
    note += "" if listing.several else ". A method such as fedquad_semi can use them"
    return replace(listing, unlabelled=[], notes=[*listing.notes, note])


def with_unlabelled_rows(listing: Listing) -> Listing:
    """One listing, whose last rows are the unlabelled images."""
    if not listing.unlabelled:
        return listing
    paths, sites, groups = map(list, zip(*listing.unlabelled, strict=True))
    own_groups = [group or f"only {path}" for group, path in zip(groups, paths, strict=True)]
    return replace(
        listing,
        pictures=lambda: chain(listing.pictures(), paths),
        labels=listing.labels + [""] * len(paths),
        splits=listing.splits + [UNLABELLED] * len(paths),
        sites=listing.sites + sites if listing.sites else None,
        groups=listing.groups + own_groups if listing.groups else None,
        unlabelled=[],
    )


class NoLabels(FedQuadError):
    """All the images are unlabelled, and the method can't use such images."""


def _set_apart(folder: Folder, names: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Folder]]:
    """Each folder that is named like `unlabelled`, after the names of those that lead to it."""
    for each in folder.folders:
        if split_of(each.name) == UNLABELLED:
            yield names, each
        else:
            yield from _set_apart(each, (*names, each.name))


def _left_out(paths: list[str]) -> str:
    return f"Left out {len(paths):,} files, unlabelled: {some(paths, 3)}"
