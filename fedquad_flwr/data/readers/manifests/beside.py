"""What a table of several labels leaves to its surroundings: the split, and the patient.

Tables of one label aren't read so, because the runs that are stored on them need their split.
"""

import os
import re
from pathlib import Path

from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.readers.manifests.locate import has_suffix
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_in
from fedquad_flwr.errors import FedQuadError

PATIENT_FOLDER = re.compile(r"(?i).*/((?:patient|subject|sub)[ _-]?\d+)/")


def split_by_lists(listing: Listing, folder: Path) -> None:
    """Follow files such as train_list.txt and test_list.txt, with an image on each line."""
    splits: dict[str, str] = {}
    lists, names = [], [_name(str(path)) for path in listing.pictures()]
    for path in sorted(folder.glob("*.txt")):
        if not (split := split_in(path.stem)) or split == UNLABELLED or not path.is_file():
            continue
        lines = set(map(_name, path.read_text("utf-8-sig", "replace").splitlines())) - {""}
        if all(map(has_suffix, lines)) and (listed := lines.intersection(names)):
            lists.append(path.name)
            if twice := sorted(name for name in listed if splits.setdefault(name, split) != split):
                raise _unclear(f"{some(twice, 3)} are in more than one of {some(lists)}")
    if "train" not in splits.values() or len(set(splits.values())) < 2:
        return
    if missing := [name for name in names if name not in splits]:
        raise _unclear(f"{some(missing, 3)} are in none of {some(lists)}")
    listing.splits = [splits[name] for name in names]
    listing.notes.append(f"The split is read from {some(lists)}")


def group_by_folders(listing: Listing) -> None:
    """Where every image lies below a folder such as patient00042, and there are several."""
    found = [PATIENT_FOLDER.match(str(path).replace(os.sep, "/")) for path in listing.pictures()]
    groups = [match[1] for match in found if match]
    if len(groups) == len(found) and len(set(groups)) > 1:
        listing.groups = groups
        listing.notes.append(f"Images are grouped by their folders, such as {groups[0]!r}")


def _name(path: str) -> str:
    return path.strip().replace("\\", "/").rpartition("/")[2]


def _unclear(why: str) -> FedQuadError:
    return FedQuadError(f"{why}. Correct the lists, or set data.columns.split=none to ignore them")
