"""What a method does after its last round: finish the shared model, or tune personal ones."""

import logging
from functools import partial

import torch
from torch import Tensor

from fedquad_flwr.config.stages import stages_of
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.probe import fit_probe
from fedquad_flwr.evaluation.threads import single_threaded_ops
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.round import STATE_BYTES
from fedquad_flwr.federation.scorer import Scorer
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.term import overrides
from fedquad_flwr.models.rebuilt import rebuilt
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.participation import select
from fedquad_flwr.queries.catalogue import DESCRIBING, PERSONAL
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.queries.statistics import class_means
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors, nest, size_in_bytes

log = logging.getLogger(__name__)

UNSEEN = -1e4  # the bias of a class that no client reported
TUNED_BYTES = 128 << 20  # of the personal models that are held at once, unless a round has more


def finished(
    population: Population, model: Replica, clients: list[int]
) -> tuple[Replica, dict[str, int]]:
    """The model as the terms' `finish` leaves it, from these clients' means, and the bytes sent."""
    cfg, spec = population.cfg, model.network.spec
    terms = [term for term in build_terms(cfg.method) if overrides(term, "finish")]
    if not terms or not clients:
        return model, {}
    log.info("finishing the model from the class means of %d clients", len(clients))
    images, weights = population.images(clients), nest("weights", model.weights())
    exchange = Exchange(DESCRIBING, population, images, weights, spec=spec).run()
    means, tensors = class_means(exchange.mean), Tensors()
    if any(each.isnan().all() for each in means.values()):
        raise FedQuadError("no client has privacy.min_class_count images of any class")
    fit = partial(fit_head, classes=len(spec.classes))
    with single_threaded_ops():  # so that the bits don't depend on the cores
        for term in terms:
            tensors |= term.finish(means, generator(cfg.seed, "finish"), fit)
    network = rebuilt(model.network, tensors, spec.readout)
    return Replica(network, model.device.type, network.bf16), exchange.bytes


def fit_head(embeddings: Tensor, labels: Tensor, classes: int) -> Tensors:
    """The probe's logistic regression, as a head. It never predicts a class that has no row."""
    logits, width = fit_probe(embeddings, labels, classes), embeddings.shape[1]
    bias = logits(torch.zeros(1, width))[0]  # the fit is affine, so this reads it off
    weight = (logits(torch.eye(width)) - bias).T.nan_to_num()
    return {"head.weight": weight, "head.bias": bias.nan_to_num(neginf=UNSEEN)}


def personal_scores(
    population: Population,
    scorer: Scorer,
    model: Replica,
    weights: Tensors,
    states: ClientStates,
    clients: list[int],
) -> dict[int, float]:
    """The accuracy of these clients' personal models, after the method's `final` stages.

    A real site runs those stages when it is asked to score. `states` stays as it is, for a run
    that is given more rounds.
    """
    has_final = any(stage.model == "final" for stage in stages_of(population.cfg.method))
    if not (has_final and population.link.simulated):
        return scorer.score_personal(model, weights, states, clients)
    log.info("tuning the personal models of %d clients", len(clients))
    found, size = dict[int, float](), size_in_bytes(weights | model.untrained_local)
    at_once = max(len(select(population.cfg, population.sizes, 1)), TUNED_BYTES // size)
    for start in range(0, len(clients), at_once):
        some = clients[start : start + at_once]
        exchange = Exchange(
            PERSONAL, population, population.images(some), nest("weights", weights),
            states={client: states.get(client) or {} for client in some},
            group_size=max(1, STATE_BYTES // size),
        ).run()  # fmt: skip
        tuned = [client for client in some if client not in exchange.missing]
        found |= scorer.score_personal(model, weights, exchange.states, tuned)
    return found
