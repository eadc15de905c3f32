"""The work that every peer does, and the record that it leaves."""

import json
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

BATCH_SIZE = 128
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-5


class Work:
    """A population of clients, and which of them train in each round."""

    def __init__(self, folder: Path) -> None:
        plan = json.loads((folder / "work.json").read_text())
        self.folder = folder
        self.classes: int = plan["classes"]
        self.epochs: int = plan["epochs"]
        self.clients: list[list[int]] = plan["clients"]
        # An empty client has no weight in the average.
        self.rounds = [[c for c in cohort if self.clients[c]] for cohort in plan["rounds"]]
        self.pixels = np.load(folder / "pixels.npy", mmap_mode="r")
        self.labels = np.load(folder / "labels.npy").astype(np.int64)
        sample = self.pixels[:: max(1, len(self.pixels) // 200)]
        self.mean = sample.mean((0, 1, 2)).astype(np.float32)[:, None, None]
        self.std = sample.std((0, 1, 2)).astype(np.float32)[:, None, None]

    def data(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        """A client's normalised images, channels first, and its labels."""
        indices = self.clients[client]
        images = self.pixels[indices].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        return (images - self.mean) / self.std, self.labels[indices]


@cache
def load_work(folder: Path) -> Work:
    """Read the work once in each process."""
    return Work(folder)


@dataclass
class Record:
    """One entry a round. An image counts once for each epoch that trained on it."""

    round_seconds: list[float] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    images: list[int] = field(default_factory=list)

    def add(self, seconds: float, loss: float, images: int) -> None:
        self.round_seconds.append(seconds)
        self.loss.append(loss)
        self.images.append(images)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))
