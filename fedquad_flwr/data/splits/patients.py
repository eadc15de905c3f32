"""A DICOM image's patient as its group, so that no split parts a patient's images."""

from dataclasses import replace

import numpy as np

from fedquad_flwr.data.dataset import encoded
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.splits.assignment import rows_by_site
from fedquad_flwr.data.splits.copies import connected


def with_patients(listing: Listing, ids: np.ndarray) -> Listing:
    """The listing, in which images that share a patient, a study or a given group are one group.

    `ids` has two numbers for each image, its patient's and its study's, which are 0 if unknown.
    """
    if not ids.any():
        return listing
    ids, notes = without_stand_ins(listing, ids)
    notes.insert(0, "DICOM images are grouped by the patient and study in their headers")
    rows, ties = np.arange(len(ids)), [*ids.T]
    if listing.groups:
        ties.append(encoded(listing.groups)[1] + 1)
    firsts = [np.where(each > 0, _first_alike(each), rows) for each in ties]
    first = connected(np.tile(rows, len(ties)), np.concatenate(firsts), len(rows))
    groups = [listing.groups[row] if listing.groups else str(row) for row in first.tolist()]
    return replace(listing, groups=groups, notes=listing.notes + notes)


def without_stand_ins(listing: Listing, ids: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The `ids` with 0 for one that all of a site's images share, and notes for the user."""
    ids, notes = ids.copy(), []
    for site, rows in rows_by_site(listing).items():
        for kind, own in (("patient", ids[:, 0]), ("study", ids[:, 1])):
            if len(np.setdiff1d(own[rows], [0])) == 1 and np.count_nonzero(own[rows]) > 1:
                own[rows] = 0  # an anonymiser's stand-in, which would leave nothing to test on
                where = f" at {site!r}" if site else ""
                notes.append(f"Warning: all DICOM images{where} name one {kind}, which is ignored")
    return ids, notes


def _first_alike(values: np.ndarray) -> np.ndarray:
    """For each row, the first that has its value."""
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]
