"""A gallery's embeddings, kept in the cache so that only new and changed images are embedded."""

import hashlib
import io
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from fedquad_flwr.data.cache import cache_root
from fedquad_flwr.data.images.stream import Unreadable
from fedquad_flwr.data.readers.listing import Packed, Picture
from fedquad_flwr.data.readers.sources import files_stamp
from fedquad_flwr.files import write_atomically
from fedquad_flwr.inference.inputs import pictures

if TYPE_CHECKING:
    from fedquad_flwr.inference.model import Model

log = logging.getLogger(__name__)


def cached_embeddings(model: "Model", source: Path) -> tuple[list[str], np.ndarray]:
    """As `model.embed(source)`, but that unreadable images are left out with a warning."""
    channels = model.network.spec.channels
    name = hashlib.sha256(model.embedding_id.encode() + bytes(source.resolve())).hexdigest()[:32]
    file = cache_root(None) / "galleries" / f"{name}.npz"
    listed = [_name_and_key(picture) for picture in pictures(source, channels)]
    keys, known = dict(listed), _read(file)
    before = len(known)
    try:
        if any(missing := [key not in known for _, key in listed]):
            for names, batch in model.embedded(compress(pictures(source, channels), missing)):
                known.update(zip(map(keys.__getitem__, names), batch.cpu().numpy(), strict=True))
    except Unreadable as error:
        if known.keys().isdisjoint(keys.values()):
            raise
        log.warning("left out of the gallery: %s", error)
    finally:  # also after Ctrl-C, so that the next call goes on from here
        keys = {name: key for name, key in keys.items() if key in known}
        if keys and len(known) > before:
            _write(file, list(keys.values()), known)
    return list(keys), _stacked(keys.values(), known)


def _name_and_key(picture: Picture) -> tuple[str, str]:
    """The key changes whenever the image does."""
    if isinstance(picture, Packed):
        values = np.asarray(picture.content)
        content = f"{values.shape}{values.dtype}".encode() + values.tobytes()
        return picture.name, hashlib.sha256(content).hexdigest()
    assert isinstance(picture, str)
    return picture, files_stamp([os.path.abspath(picture)])  # noqa: PTH100 (pathlib is much slower)


def _read(file: Path) -> dict[str, np.ndarray]:
    """Empty if the file is missing or damaged."""
    with suppress(OSError, BadZipFile, EOFError, KeyError, ValueError), np.load(file) as stored:
        return dict(zip(stored["keys"].astype(str).tolist(), stored["embeddings"], strict=True))
    return {}


def _write(file: Path, keys: list[str], known: dict[str, np.ndarray]) -> None:
    np.savez(content := io.BytesIO(), keys=np.array(keys, bytes), embeddings=_stacked(keys, known))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, content.getvalue())
    except OSError as error:
        log.warning("the gallery's embeddings can't be kept (%s): set FEDQUAD_CACHE", error)


def _stacked(keys: Iterable[str], known: dict[str, np.ndarray]) -> np.ndarray:
    return np.array([known[key] for key in keys])
