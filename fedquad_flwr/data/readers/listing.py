"""What every kind of source is turned into before a pixel is decoded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from fedquad_flwr.data.dataset import encoded
from fedquad_flwr.data.readers.several_labels import LabelLists


class Packed(NamedTuple):
    """An image inside an archive: a file's bytes, or an array."""

    name: str
    content: bytes | np.ndarray


# A file's path, an image in an archive, or an array of (height, width[, channels]).
Picture = str | Packed | np.ndarray


class UnlabelledFile(NamedTuple):
    path: str
    site: str = ""
    group: str = ""


@dataclass
class Listing:
    """A row for each image, in the order in which they are stored."""

    pictures: Callable[[], Iterable[Picture]]  # read anew at each call
    labels: list[str]
    splits: list[str]  # "train", "val" or "test"
    sites: list[str] | None = None
    groups: list[str] | None = None
    # Where the images have few shapes, as in an array: a picture of each, to save looking at all.
    samples: list[Picture] | None = None
    untested: set[str] = field(default_factory=set)  # sites that ask for no test images
    notes: list[str] = field(default_factory=list)  # for the user: how the source was understood
    several: LabelLists | None = None  # how to read `labels`, unless each is one class
    unlabelled: list[UnlabelledFile] = field(default_factory=list)  # these have no row

    def numbered(self, chosen: Iterable[bool] | None = None) -> tuple[tuple[str, ...], np.ndarray]:
        """The classes of the chosen rows, and their labels as `Images.labels` holds them."""
        cells = self.labels if chosen is None else list(compress(self.labels, chosen))
        return self.several.matrix(cells) if self.several else encoded(cells)
