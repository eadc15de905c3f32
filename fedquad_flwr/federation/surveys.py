"""Forward-only exchanges: one whitens the first layer, and one solves the final classifier."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from fedquad_flwr.data.dataset import some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.threads import side_by_side
from fedquad_flwr.federation.gathering import Gathering
from fedquad_flwr.federation.messages import Link, Reply, Task
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.selection import attending
from fedquad_flwr.federation.statistics import survey, unpack_symmetric
from fedquad_flwr.federation.vetting import check_shapes
from fedquad_flwr.models.closed_form import discriminant, whitening_filters
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors, nest, under

log = logging.getLogger(__name__)

_TOO_FEW = "no client has privacy.min_class_count images of any class"


class Survey(Gathering):
    """`subject` is patches or features; `statistics.survey` says what each client sends."""

    def __init__(
        self, population: Population, subject: str, clients: list[int], weights: Tensors
    ) -> None:
        super().__init__(population, clients, nest("weights", weights), f"the sums of {subject}")
        self.subject, spec = subject, population.spec
        blank = torch.zeros(1, spec.size, spec.size, spec.channels, dtype=torch.uint8)
        example = survey(
            subject, population.replica.network, self.cfg, [blank], torch.tensor([0]), 0
        )
        self._shapes = {name: tuple(each.shape) for name, each in example.items()}

    def task(self, group: list[int]) -> Task:
        return Task("survey", self.cfg, self.population.spec, 0, group, {"subject": self.subject})

    def inspect(self, task: Task, reply: Reply) -> None:
        check_shapes(under("update", reply.tensors), self._shapes)

    def take(self, link: Link, traffic: dict[str, int]) -> Tensors:
        """The clients' mean. The bytes sent are added to `traffic`."""
        for task, reply in link.exchange(self.plan(), self.timeout):
            self.fold(task, reply)
        self.check_quorum()
        for direction, count in self.bytes.items():
            traffic[direction] = traffic.get(direction, 0) + count
        return self.sum.mean()


def whitened(
    population: Population, link: Link, weights: Tensors, traffic: dict[str, int]
) -> Tensors:
    """The weights with a first layer that whitens the patches of the first round's clients."""
    clients, _ = attending(population.cfg, population.sizes, 1)
    if not clients:
        return weights
    mean = Survey(population, "patches", clients, {}).take(link, traffic)
    if not mean["share"]:
        raise FedQuadError(f"model.whiten: {_TOO_FEW}")
    patch, products = (mean[name].double() / mean["share"] for name in ("patch", "products"))
    covariance = products - patch.outer(patch)
    population.replica.load(weights)
    filters = population.replica.network.get_parameter("backbone.conv1.weight").detach()
    found = whitening_filters(covariance, len(filters), generator(population.cfg.seed, "whitening"))
    filters.copy_(found.view(filters.shape))
    return population.replica.weights()


@contextmanager
def solved(
    population: Population,
    link: Link,
    weights: Tensors,
    clients: list[int],
    traffic: dict[str, int],
) -> Iterator[Tensors]:
    """Within it, the population has the network that ships, whose weights are yielded.

    With `model.readout`, that is the backbone under a linear discriminant solved from the sums
    of these clients' features. No label skew can bias it: the sums are those of the pooled images.
    """
    readout, trained = population.cfg.model.readout, population.replica
    if readout == "none" or not clients:
        yield weights
        return
    log.info("solving the final classifier from the feature sums of %d clients", len(clients))
    exchange = Survey(population, "features", clients, weights)
    mean = exchange.take(link, traffic)
    sums, shares = mean["class_sums"], mean["class_counts"][:, 0]
    if not shares.any():
        raise FedQuadError(f"model.readout: {_TOO_FEW}")
    if unseen := [
        name for name, share in zip(population.spec.classes, shares, strict=True) if not share
    ]:
        log.warning(
            "no client reported the classes %s, so the model never predicts them", some(unseen)
        )
    products = unpack_symmetric(mean["products"], sums.shape[1])
    # On one thread, so that its bits don't depend on the cores.
    solve = partial(discriminant, sums, shares, products)
    [layers] = side_by_side(solve, [exchange.sum.images], sums.device)
    width = len(layers["embedding.bias"])
    spec = replace(population.spec, readout=readout, head=True, embedding=width)
    shipped = population.initial_replica(spec, trained.device.type, trained.network.bf16)
    trained.load(weights)
    backbone = trained.network.backbone.state_dict(prefix="backbone.")
    shipped.network.load_state_dict(backbone | layers)
    with _standing_in(population, shipped):
        yield shipped.weights()


@contextmanager
def _standing_in(population: Population, replica: Replica) -> Iterator[None]:
    before = population.replica
    population.replica, population.spec = replica, replica.network.spec
    try:
        yield
    finally:
        population.replica, population.spec = before, before.network.spec
