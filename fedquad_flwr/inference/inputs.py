"""What users hand to a model, as a stream of pictures."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from fedquad_flwr.data.decode import as_array
from fedquad_flwr.data.readers.listing import Picture
from fedquad_flwr.data.readers.manifests.manifest import listed_paths
from fedquad_flwr.data.readers.manifests.sheets import is_table
from fedquad_flwr.data.readers.npz import named_images
from fedquad_flwr.data.readers.walk import walk_images
from fedquad_flwr.errors import FedQuadError

# An image file, a folder, a manifest, an .npz, an opened image, or one image as an array.
Input = str | os.PathLike[str] | Image.Image | np.ndarray
Inputs = Input | Iterable[Input]


def pictures(inputs: Inputs, channels: int) -> Iterator[Picture]:
    """A bare array is a batch of images."""
    if isinstance(inputs, str | os.PathLike | Image.Image):
        inputs = [inputs]
    if isinstance(inputs, list | tuple):  # a mistyped path should not wait its turn
        for each in inputs:
            if isinstance(each, str | os.PathLike) and not Path(each).exists():
                raise FedQuadError(f"{each} does not exist")
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf" and not _is_batch(inputs):
        raise FedQuadError(
            f"an array of shape {inputs.shape} is not a batch of images: put one image in a list"
        )
    return chain.from_iterable(_expand(each, channels) for each in inputs)


def _is_batch(array: np.ndarray) -> bool:
    return array.ndim > 3 or (array.ndim == 3 and array.shape[2] not in (1, 3, 4))


def _expand(each: Input, channels: int) -> Iterator[Picture]:
    if isinstance(each, Image.Image):
        yield as_array(each)
    elif not isinstance(each, str | os.PathLike):
        yield np.asarray(each)
    else:
        found = _in_path(os.fspath(each), channels)
        if (first := next(found, None)) is None:
            raise FedQuadError(f"{each} holds no images")
        yield from chain([first], found)


def _in_path(name: str, channels: int) -> Iterator[Picture]:
    path = Path(name)
    if path.is_dir():
        return walk_images(name)
    if path.suffix.lower() == ".npz":
        return named_images(path, channels)
    if is_table(path):
        return iter(listed_paths(path))
    return iter([name])


def pictures_named(names: Collection[str], channels: int) -> Iterator[Picture]:
    """The images that had these names in an earlier result, where they are still to be found."""
    yield from filter(os.path.isfile, names)
    packed = (re.fullmatch(r"(?is)(.*\.npz):.*images\[\d+\]", name) for name in names)
    for archive in filter(os.path.isfile, {found[1] for found in packed if found}):
        yield from (each for each in named_images(Path(archive), channels) if each.name in names)
