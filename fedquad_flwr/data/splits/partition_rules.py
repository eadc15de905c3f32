"""Ways to deal images out. Each returns the client that owns each image."""

import math

import numpy as np
from numpy.random import Generator

from fedquad_flwr.data.dataset import rows_by_value
from fedquad_flwr.errors import FedQuadError


def iid(images: int, clients: int, rng: Generator) -> np.ndarray:
    """Shuffled, with sizes that differ by one at most."""
    return rng.permutation(clients)[rng.permutation(images) % clients]


def quantity_skew(images: int, clients: int, alpha: float, rng: Generator) -> np.ndarray:
    """Sizes in Dirichlet(alpha) proportions, whatever the labels."""
    if math.isinf(alpha):
        return iid(images, clients, rng)
    # Gamma(a) = Gamma(a + 1) U^(1/a), taken in logarithms because a small alpha underflows.
    logs = np.log(rng.standard_gamma(alpha + 1, clients)) - rng.exponential(size=clients) / alpha
    edges = np.cumsum(np.exp(logs - logs.max()))
    # Evenly spaced points with a random offset round each share up or down without bias.
    points = (rng.permutation(images) + rng.random()) / images * edges[-1]
    return rng.permutation(clients)[np.searchsorted(edges[:-1], points, side="right")]


def label_skew(labels: np.ndarray, clients: int, alpha: float, rng: Generator) -> np.ndarray:
    """For each class, Dirichlet(alpha) proportions over the clients."""
    if math.isinf(alpha):
        return iid(len(labels), clients, rng)
    owners = np.empty(len(labels), np.int64)
    for members in _by_class(labels):
        owners[members] = quantity_skew(len(members), clients, alpha, rng)
    return owners


def few_classes(labels: np.ndarray, clients: int, each: int, rng: Generator) -> np.ndarray:
    """`each` classes a client. A class is shared evenly among the clients that hold it."""
    classes = _by_class(labels)
    least = math.ceil(len(classes) / clients)
    if not least <= each <= len(classes):
        raise FedQuadError(
            f"partition.classes_per_client={each} can't share {len(classes)} classes among "
            f"{clients} clients: choose from {least} to {len(classes)}"
        )
    owners = np.empty(len(labels), np.int64)
    seats = rows_by_value(_deal_classes(len(classes), clients, each, rng), len(classes))
    for members, seat in zip(classes, seats, strict=True):
        owners[members] = (seat // each)[iid(len(members), len(seat), rng)]
    return owners


def _by_class(labels: np.ndarray) -> list[np.ndarray]:
    return [members for members in rows_by_value(labels, int(labels.max()) + 1) if len(members)]


def _deal_classes(classes: int, clients: int, each: int, rng: Generator) -> np.ndarray:
    """Shuffled decks of the classes, end to end, with no class twice in a hand of `each`."""
    decks = rng.random((math.ceil(clients * each / classes), classes)).argsort(axis=1)
    for number in np.flatnonzero(np.arange(len(decks)) * classes % each):
        held = decks[number - 1, -(number * classes % each) :]
        repeats = (decks[number, :, None] == held).any(axis=1)
        decks[number] = decks[number, np.argsort(repeats, kind="stable")]
    return decks.ravel()[: clients * each]
