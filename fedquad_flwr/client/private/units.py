"""A task's images, by the unit that each belongs to, and the threads that sum over them."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.answers import Order
from fedquad_flwr.client.executors import Executor, Replicas
from fedquad_flwr.privacy.clipping import Factors, clipped_products, pieces
from fedquad_flwr.privacy.gaussian import poisson_sample
from fedquad_flwr.queries.messages import BadReply
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)

Piece = TypeVar("Piece", np.ndarray, list[Any])  # some units


@dataclass
class Units:
    order: Order
    replicas: Replicas
    pool: ThreadPoolExecutor
    needs_weights: bool = True
    states: Tensors = field(default_factory=dict)  # for the server to keep, named CLIENT/NAME

    def __post_init__(self) -> None:
        self.details: dict[str, Any] = self.order.task.details
        self.cfg, self.length = self.order.task.cfg, self.details["length"]
        self.classes, self.clip = len(self.order.dataset.classes), self.cfg.privacy.clip or 1.0

    @cached_property
    def chosen(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the labelled training images that are in this sum, and each one's unit."""
        task, host, dataset = self.order[:3]
        own = [host.images_of(task, dataset, client) for client in task.clients]
        rows, unit = np.concatenate(own), self.cfg.privacy.unit
        if unit == "client":  # the server has drawn these already
            units = np.repeat(np.arange(len(own)), list(map(len, own)))
        elif unit == "image":
            units = rows
        elif dataset.train.groups is None:
            raise BadReply("privacy.unit=group needs each image's group, and its data names none")
        else:
            units = dataset.train.groups[rows]
        distinct, units = np.unique(units, return_inverse=True)
        kept = poisson_sample(len(distinct), 1 if unit == "client" else self.details["rate"])[units]
        return rows[kept], units[kept]

    def pixels(self, rows: np.ndarray) -> Tensor:
        store = self.order.store
        return store.take(store.place(rows.flatten()))

    def labels(self, rows: np.ndarray) -> Tensor:
        store = self.order.store
        return store.upload(torch.from_numpy(store.labels[rows.flatten()]))

    def summed(self, work: Callable[[Executor, Piece], Tensor], over: Iterable[Piece]) -> Tensor:
        """The total of `work`, which gets a model with the task's weights."""
        total, lock = torch.zeros(self.length, dtype=torch.float64), threading.Lock()

        def add(piece: Piece) -> None:
            try:
                with self.replicas.borrow() as replica:
                    if self.needs_weights:  # or it would have those that other images have left
                        replica.load(replica.untrained_local | self.order.weights)
                    found = work(Executor(replica), piece).cpu().view(self.length)
            except Exception:
                if not self.order.host.at_site:
                    raise
                # A server could make a task fail for just some images, and read the error.
                if len(piece) == 1:
                    log.exception("A unit is left out of a private sum")
                for place in range(len(piece) * (len(piece) > 1)):
                    add(piece[place : place + 1])
                return
            with lock:
                total.add_(found)

        list(self.pool.map(add, over))
        return total

    def products(self, factors: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        """`factors` gets the network in evaluation mode, and then the arguments of `Factors`."""

        @torch.no_grad()
        def work(executor: Executor, piece: np.ndarray) -> Tensor:
            of_rows: Factors = partial(factors, executor.replica.network.eval())
            return clipped_products(piece, of_rows)

        return self.summed(work, pieces(*self.chosen, self.length))

    def shared(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """The server's tensor. In another shape, broadcasting could mix the images of a batch."""
        found = self.order.shared.get(name)
        if found is None or found.shape not in shapes:
            raise BadReply(f"the task's {name} has the wrong shape")
        return found

    def centres(self) -> Tensor | None:
        shape = self.classes, self.replicas.spec.embedding
        return self.shared("centres", shape) if "centres" in self.order.shared else None

    def means(self, of_images: Callable[..., Tensor]) -> Tensor:
        """Each unit's part is its mean of `of_images(network, rows)`, which has a row for each."""

        def factors(network: Any, rows: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
            found = of_images(network, rows).view(*rows.shape, -1)
            return found.new_full((*rows.shape, 1), 1 / size), found

        return self.products(factors)
