"""Who a run's clients are and how to reach them: virtual ones, or real sites."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.recipients import Recipients
from fedquad_flwr.tensors import Tensors


class Population(Recipients):
    """Its `cfg` has the settings that were left to us filled in."""

    spec: ModelSpec
    sizes: np.ndarray  # each client's training images
    unlabelled: np.ndarray  # those of them that have no label
    are_sites = True  # real sites, or the sites of a simulation's data
    like_sites = True  # real sites, or a simulation that rehearses their rules

    @abstractmethod
    def greet(self) -> None:
        """Once, before the first round."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The entries of summary.json that are about the clients."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps, to resume with the same clients."""

    @abstractmethod
    def key(self, client: int) -> str:
        """A site's name, or a virtual client's number."""

    def name(self, client: int) -> str:
        key = self.key(client)
        return f"client {key}" if key == str(client) else f"site {key!r}"

    def images(self, clients: Iterable[int]) -> dict[int, int]:
        return {client: int(self.sizes[client]) for client in clients}

    def labelled_images(self, clients: Iterable[int]) -> dict[int, int]:
        """For a sum by class. A client without labels is left out: its zeros would hide nobody."""
        labelled = self.sizes - self.unlabelled
        return {client: int(labelled[client]) for client in clients if labelled[client]}

    def giving_cover(self, clients: Collection[int]) -> int:
        return len(self.labelled_images(clients))

    def with_images(self) -> list[int]:
        """The clients that have any to train on."""
        return np.flatnonzero(self.sizes).tolist()

    def refresh(self) -> None:
        """Take in the clients that have come since the last round."""

    def check_update(self, task: Task, update: Tensors) -> None:
        """Raise BadReply unless the update holds what the method's terms report for this task."""
