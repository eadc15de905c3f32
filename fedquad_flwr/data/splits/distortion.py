"""Feature skew and label noise, which any split can have on top.

The distorted training images are a data set of their own in the cache, so workers read them as any
other. Test images and held-out images keep their pixels and labels.
"""

import hashlib
import math
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.participation import share_of
from fedquad_flwr.seeds import generator

VERSION = 1  # raise it when the same settings would give other images
VALUES_AT_ONCE = 1 << 22
# At feature_skew=1, the most that a camera's gamma and its gains differ from 1 by, as a factor,
# and the largest deviation of its noise, for pixels from 0 to 1.
GAMMA, GAIN, NOISE = 3.0, 2.0, 0.2


@dataclass(frozen=True)
class Distortion:
    """The settings of `PartitionConfig` by these names, and the seed of their draws."""

    feature_skew: float = 0.0
    label_noise: float = 0.0
    noisy_clients: float = 1.0
    seed: int = 0

    @classmethod
    def of(cls, cfg: Config) -> "Distortion":
        asked = cfg.partition
        found = cls(asked.feature_skew, asked.label_noise, asked.noisy_clients, cfg.seed)
        return found or cls()

    def __bool__(self) -> bool:
        return bool(self.feature_skew or self.label_noise)

    def cameras(self, clients: int, channels: int) -> np.ndarray:
        """A row for each client: its gamma, its noise's deviation, and each channel's gain."""
        drawn = generator(self.seed, "cameras").uniform(-1, 1, (clients, 2 + channels))
        cameras = GAIN ** (self.feature_skew * drawn)
        cameras[:, 0] = GAMMA ** (self.feature_skew * drawn[:, 0])
        cameras[:, 1] = NOISE * self.feature_skew * np.abs(drawn[:, 1])
        return cameras.astype(np.float32)

    def noisy_labels(
        self, labels: np.ndarray, owners: np.ndarray, clients: int, classes: int
    ) -> np.ndarray:
        """At the noisy clients, each label may become any other class."""
        rng = generator(self.seed, "label noise")
        noisy = rng.permutation(clients) < math.ceil(share_of(self.noisy_clients, clients))
        wrong = (rng.random(len(labels)) < self.label_noise) & (owners >= 0) & noisy[owners]
        others = (labels + rng.integers(1, max(classes, 2), len(labels))) % classes
        return np.where(wrong & (labels >= 0), others, labels)


def photographed(pixels: np.ndarray, cameras: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The images through `cameras`, which has one row, or a row for each image."""
    cameras = cameras[:, None, None]
    values = (pixels / np.float32(255)) ** cameras[..., :1] * cameras[..., 2:]
    values += cameras[..., 1:2] * rng.standard_normal(pixels.shape, np.float32)
    return np.rint(255 * values.clip(0, 1)).astype(np.uint8)


def distorted(source: Dataset, owners: np.ndarray, clients: int, how: Distortion) -> Dataset:
    """The data set as the clients hold it. A negative owner is no client."""
    if not how:
        return source
    train = source.train
    if how.label_noise and source.target == "several":
        raise FedQuadError("partition.label_noise needs data with one label an image")
    if how.label_noise:
        noisy = how.noisy_labels(train.labels, owners, clients, len(source.classes))
        train = replace(train, labels=noisy)
    key = hashlib.sha256(repr((VERSION, source.folder.name, clients, how)).encode())
    key.update(owners.tobytes() + train.labels.tobytes())
    folder = source.folder.with_name(f"distorted-{key.hexdigest()[:32]}")
    if not folder.exists():
        _write(folder, replace(source, train=train), owners, clients, how)
    pixels = np.asarray(np.load(folder / "train_pixels.npy", mmap_mode="r"))
    return replace(source, folder=folder, train=replace(train, pixels=pixels))


def _write(folder: Path, data: Dataset, owners: np.ndarray, clients: int, how: Distortion) -> None:
    """The files that don't change are links. The folder appears whole, or not at all."""
    partial = Path(tempfile.mkdtemp(".partial", dir=folder.parent))
    try:
        np.save(partial / "train_labels.npy", data.train.labels)
        if how.feature_skew:
            _write_pixels(partial / "train_pixels.npy", data.train.pixels, owners, clients, how)
        for path in [*data.folder.glob("*.npy"), data.folder / "dataset.json"]:
            with suppress(FileExistsError):
                (partial / path.name).symlink_to(Path("..", data.folder.name, path.name))
        partial.rename(folder)
    except OSError:
        if not folder.exists():  # else another run has just written the same
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_pixels(
    path: Path, pixels: np.ndarray, owners: np.ndarray, clients: int, how: Distortion
) -> None:
    cameras, rng = how.cameras(clients, pixels.shape[-1]), generator(how.seed, "camera noise")
    step = max(1, VALUES_AT_ONCE // pixels[0].size)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(pixels))
        for start in range(0, len(pixels), step):
            part, holders = pixels[start : start + step], owners[start : start + step]
            seen = photographed(part, cameras[holders], rng)
            file.write(np.where(holders[:, None, None, None] >= 0, seen, part).tobytes())
