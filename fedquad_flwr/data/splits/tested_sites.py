"""`data.test_sites`: sites that are only tested on, on all their images."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fedquad_flwr.data.dataset import canonical, encoded, some, sorted_names
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.errors import FedQuadError

WHOLE = [""]  # as the setting of a real test site, which means all its images. No site has no name.


def check_names(test_sites: Collection[str], sites: Sequence[str]) -> None:
    """Refuse a name that isn't among the `sites`, and a run with no site left to train."""
    named = set(map(canonical, test_sites))
    if named and not sites:
        raise FedQuadError("data.test_sites needs data that is split by site, and this isn't")
    if unknown := sorted_names(named - set(sites)):
        raise FedQuadError(
            f"data.test_sites names {some(unknown)}, but the sites are {some(sites)}"
        )
    if named and named == set(sites):
        raise FedQuadError("data.test_sites names all the sites, which leaves none to train")


def is_named(site: str, test_sites: Collection[str]) -> bool:
    return canonical(site) in map(canonical, test_sites)


def tested_rows(listing: Listing, test_sites: list[str]) -> np.ndarray:
    """The mask of the test sites' images."""
    if test_sites in ([], WHOLE):
        return np.full(len(listing.labels), bool(test_sites))
    sites, numbers = encoded(listing.sites or [])
    check_names(test_sites, sites)
    return np.isin(sites, list(map(canonical, test_sites)))[numbers]


def as_test_images(listing: Listing, tested: np.ndarray) -> Listing:
    if not tested.any():
        return listing
    return replace(listing, splits=np.where(tested, "test", listing.splits).tolist())


def to_choose_a_shape(listing: Listing, tested: np.ndarray) -> Listing:
    """With the pictures of the sites that train, if any do."""
    if tested.all():
        return listing
    return replace(listing, pictures=lambda: compress(listing.pictures(), ~tested))
