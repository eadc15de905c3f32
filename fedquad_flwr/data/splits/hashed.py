"""Holding images out by a hash, so that no image has a say in where another goes.

Differential privacy needs that: under a stratified split, one image more moves several others.
"""

import hashlib
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.readers.listing import Listing, Packed, Picture


def group_hashes(listing: Listing, ids: np.ndarray) -> np.ndarray | None:
    """A number for each image's group, or None without any. `ids` are DICOM's patient and study.

    An image is in the group that its own row or header names. Nothing joins two groups.
    """
    if listing.groups:
        return _hashes(name.encode(errors="replace") for name in listing.groups)
    known = np.where(ids[:, 0] != 0, ids[:, 0], ids[:, 1])
    if not known.any():
        return None
    return np.where(known != 0, _hashes(each.tobytes() for each in known), image_hashes(listing))


def image_hashes(listing: Listing) -> np.ndarray:
    """By the names of the file and its folder, which no setting changes as it can the pixels."""
    return _hashes(map(_identity, listing.pictures()))


def below(hashes: np.ndarray, share: float) -> np.ndarray:
    """The mask of about this share of them. A larger share includes a smaller one's."""
    return hashes < share * 2.0**63


def for_validation(train: Images, share: float, seed: int) -> np.ndarray:
    """The mask of about this share of the images, in whole groups."""
    if not share:
        return np.zeros(len(train), bool)
    own = train.pixels if train.groups is None else train.groups
    return below(_hashes(b"%d %b" % (seed, each.tobytes()) for each in own), share)


def _identity(picture: Picture) -> bytes:
    if isinstance(picture, np.ndarray):
        return picture.tobytes()
    if isinstance(picture, Packed) and isinstance(picture.content, np.ndarray):
        return picture.content.tobytes()
    name = picture.name if isinstance(picture, Packed) else picture
    return "/".join(PurePath(name).parts[-2:]).encode(errors="replace")


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.sha256(each).digest()[:8] for each in contents)
    return (np.frombuffer(digests, "<u8") >> np.uint64(1)).astype(np.int64)
