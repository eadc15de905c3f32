"""What each image was to an earlier model, so that `model.init` tests on none that trained it.

A history holds a digest of each image's decoded pixels. It never leaves a site.
"""

import hashlib
import io
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.errors import FedQuadError

NOT_PUBLIC = (
    "model.init was made from some of these images, so privacy.epsilon would not hold for them: "
    "start from a model of other images"
)
_ROW = np.dtype([("digest", "<u8"), ("role", "u1")])


class Role(IntEnum):
    """A group of images has the highest role of any of them."""

    NEW = 0
    TESTED = 1
    HELD_OUT = 2  # for validation or calibration
    TRAINED = 3


@dataclass(frozen=True)
class History:
    rows: np.ndarray  # of `_ROW`, sorted by digest, with each digest once

    @classmethod
    def after(cls, dataset: Dataset, trained: np.ndarray, earlier: "History | None") -> "History":
        """Once a run has trained on these rows of `dataset.train`. No image's role ever falls."""
        train, test = _rows(dataset.train.pixels, Role.HELD_OUT), dataset.test.pixels
        train["role"][trained] = Role.TRAINED
        more = [_rows(dataset.unlabelled.pixels, Role.TRAINED)] if dataset.unlabelled else []
        more += [earlier.rows] if earlier else []
        rows = np.concatenate([train, _rows(test, Role.TESTED), *more])
        rows = rows[np.lexsort((~rows["role"], rows["digest"]))]
        return cls(rows[np.unique(rows["digest"], return_index=True)[1]])

    @classmethod
    def read(cls, path: Path) -> "History | None":
        """None if there is no such file."""
        try:
            rows = np.load(path)
            if getattr(rows, "dtype", None) != _ROW or rows.ndim != 1 or not len(rows):
                raise ValueError("it holds something else")
        except FileNotFoundError:
            return None
        except (ValueError, EOFError) as error:
            raise FedQuadError(
                f"{path}, which lists the images that trained the model of model.init, is damaged: "
                "restore it, or delete it and give a test split that the model has never seen"
            ) from error
        return cls(rows)

    def content(self) -> bytes:
        np.save(file := io.BytesIO(), self.rows)
        return file.getvalue()

    def roles_of(self, pixels: np.ndarray) -> np.ndarray:
        digests = _rows(pixels, Role.NEW)["digest"]
        found = self.rows[
            np.searchsorted(self.rows["digest"], digests).clip(max=len(self.rows) - 1)
        ]
        return np.where(found["digest"] == digests, found["role"], Role.NEW).astype(np.uint8)


def check_not_trained_on(cfg: Config, dataset: Dataset) -> None:
    """An epsilon says nothing of what the model of `model.init` already knows."""
    roles = dataset.train.roles
    if cfg.privacy.epsilon is not None and roles is not None and (roles >= Role.HELD_OUT).any():
        raise FedQuadError(NOT_PUBLIC)


def by_group(roles: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The role of each group, for groups that are numbered from 0."""
    highest = np.zeros(groups.max() + 1, np.uint8)
    np.maximum.at(highest, groups, roles)
    return highest


def _rows(pixels: np.ndarray, role: Role) -> np.ndarray:
    rows = np.empty(len(pixels), _ROW)
    digests = b"".join(hashlib.sha256(image.data).digest()[:8] for image in pixels)
    rows["digest"], rows["role"] = np.frombuffer(digests, "<u8"), role
    return rows
