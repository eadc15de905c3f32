"""Layers that are solved from the clients' statistics: the whitened first, and the classifier."""

import logging

import torch
from torch import Tensor

from fedquad_flwr.data.dataset import some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.centres import head_keeps_centres, read_out_centres
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sampling import attending
from fedquad_flwr.models.closed_form import whitening_filters
from fedquad_flwr.models.rebuilt import rebuilt
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.catalogue import READ_OUT, WHITENING
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.statistics import solved_layers
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import nest

log = logging.getLogger(__name__)

_TOO_FEW = "no client has privacy.min_class_count images of any class"


def whiten(population: Population, model: Replica) -> dict[str, int]:
    """Make the model's first layer whiten the patches of the first round's clients.

    Returns the bytes that were sent.
    """
    clients, _ = attending(population.cfg, population.sizes, 1)
    if not clients:
        return {}
    exchange = Exchange(WHITENING, population, population.images(clients)).run()
    mean = exchange.mean
    if not mean["share"] and population.like_sites:
        log.warning("the first layer is not whitened: no site has enough images to send patches")
        return exchange.bytes
    if not mean["share"]:
        raise FedQuadError(f"model.whiten: {_TOO_FEW}")
    patch, products = (mean[name].double() / mean["share"] for name in ("patch", "products"))
    whiten_first_layer(model, products - patch.outer(patch), population.cfg.seed)
    return exchange.bytes


def whiten_first_layer(model: Replica, covariance: Tensor, seed: int) -> None:
    filters = model.network.get_parameter("backbone.conv1.weight").detach()
    found = whitening_filters(covariance, len(filters), generator(seed, "whitening"))
    filters.copy_(found.view(filters.shape))


def ask_for_features(population: Population, model: Replica, clients: list[int]) -> Exchange:
    spec, readout = model.network.spec, population.cfg.model.readout
    blank = torch.zeros(1, spec.size, spec.size, spec.channels, dtype=torch.uint8)
    with torch.no_grad():
        details = {
            "features": model.network.eval().read_out(blank.to(model.device), readout).shape[1]
        }
    weights = nest("weights", model.weights())
    images = population.labelled_images(clients)
    return Exchange(READ_OUT, population, images, weights, details, spec=spec).run()


def with_read_out(
    population: Population, model: Replica, clients: list[int]
) -> tuple[Replica, Tensor | None, dict[str, int]]:
    """The model's backbone under a linear discriminant, its class centres, and the bytes sent.

    It is solved from the sums of these clients' features. No label skew can bias it, since the
    sums are those of the pooled images.
    """
    cfg, spec = population.cfg, model.network.spec
    if cfg.model.readout == "none" or not clients:
        return model, None, {}
    if not (clients := list(population.labelled_images(clients))):
        raise FedQuadError("model.readout: none of the clients that trained has a label")
    log.info("solving the final classifier from the feature sums of %d clients", len(clients))
    exchange = ask_for_features(population, model, clients)
    shares = exchange.mean["class_counts"][:, 0]
    if not shares.any():
        raise FedQuadError(f"model.readout: {_TOO_FEW}")
    if unseen := [name for row, name in enumerate(spec.classes) if not shares[row]]:
        log.warning(
            "no client reported the classes %s, so the model never predicts them", some(unseen)
        )
    if exchange.mean.get("noise", torch.zeros(())).any():
        log.info("sites with few images have added noise, so a simulation's head would differ")
    layers = solved_layers(exchange.mean, exchange.sum.images, spec, cfg.model.readout)
    solved = rebuilt(model.network, layers, cfg.model.readout)
    centres = read_out_centres(solved, exchange.mean) if head_keeps_centres(solved.spec) else None
    return Replica(solved, model.device.type, model.network.bf16), centres, exchange.bytes
