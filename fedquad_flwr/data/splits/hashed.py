"""Drawing the test images by a hash, so that no image has a say in where another goes.

Differential privacy needs that: under a stratified split, one image more moves several others.
"""

from functools import cached_property
from pathlib import Path

import numpy as np

from fedquad_flwr.data.readers.listing import Listing, Packed, Picture
from fedquad_flwr.data.splits.holdout import below, hashes_of
from fedquad_flwr.data.splits.patients import without_stand_ins


class Hashes:
    """An image is in the group that its own row or header names. Nothing joins two groups.

    `ids` are DICOM's patient and study, as `with_patients` takes them.
    """

    def __init__(self, listing: Listing, ids: np.ndarray) -> None:
        self._listing, self._ids, self.notes = listing, ids, list[str]()
        if ids.any():
            self._ids, self.notes = without_stand_ins(listing, ids)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """A number for each image's group. A study is no patient, so it doesn't count as one."""
        if self._listing.groups:
            return hashes_of(name.encode(errors="replace") for name in self._listing.groups)
        patients = self._ids[:, 0]
        return hashes_of(each.tobytes() for each in patients) if patients.all() else None

    @cached_property
    def of_images(self) -> np.ndarray:
        """That of each image's group, patient or study, or else of its own content as stored.

        No setting changes that as it can the decoded pixels, and nor does moving the file.
        """
        if self.groups is not None:
            return self.groups
        known = np.where(self._ids[:, 0] != 0, self._ids[:, 0], self._ids[:, 1])
        pairs = zip(known, self._listing.pictures(), strict=True)
        return hashes_of(id_.tobytes() if id_ else _content(picture) for id_, picture in pairs)

    def for_testing(self, share: float) -> np.ndarray:
        return below(self.of_images, share)


def _content(picture: Picture) -> bytes:
    content = picture.content if isinstance(picture, Packed) else picture
    if isinstance(content, str):
        return Path(content).read_bytes()
    return content if isinstance(content, bytes) else content.tobytes()
