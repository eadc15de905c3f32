"""Where a client's images and state are: all that tells a real site from a simulated one."""

import zlib
from typing import Protocol

import numpy as np

from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.respond import Sender
from fedquad_flwr.tensors import Tensors


class Host(Sender, Protocol):
    def dataset(self, task: Task) -> Dataset:
        """With the classes of the task's model."""

    def images_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        """The client's rows of `dataset.train` that have a label."""

    def unlabelled_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        """Its rows without one, under `data.unlabelled`. `dataset.unlabelled` follows `train`."""

    def load_state(self, task: Task, sent: Tensors) -> Tensors:
        """A client's state, from what the server has kept for it."""

    def store_state(self, task: Task, state: Tensors) -> Tensors:
        """Returns what the server is to keep for the client."""


def stream_of(host: Host, dataset: Dataset, first_image: np.ndarray, client: int) -> int:
    """The number that picks a client's random streams.

    A site's follows its images, which are the same in simulation and deployment. Its place among
    the sites need not be.
    """
    if host.at_site or dataset.sites:
        return zlib.crc32(first_image.tobytes())
    return client
