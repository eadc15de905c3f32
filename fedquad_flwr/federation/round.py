"""One round at the server: sample the clients, have them train, and make the new model."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any

from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sampling import attending
from fedquad_flwr.federation.server_optimizer import server_step
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.models.global_generator import seeded
from fedquad_flwr.queries.catalogue import TRAINING
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.queries.statistics import class_means
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors, nest, size_in_bytes, under

GEOMETRY = ("intra", "inter", "separation", "effective_rank")
STATE_BYTES = 7 << 20  # in one message, which is copied several times on its way


@dataclass
class ServerState:
    weights: Tensors
    round: int = 0  # the last one finished
    shared: Tensors = field(default_factory=dict)  # the method's; clients get it with the model
    optimizer: Tensors = field(default_factory=dict)


def play_round(
    population: Population, state: ServerState, client_states: ClientStates, geometry: bool
) -> dict[str, Any]:
    """Move `state` on by a round, and return that round's line of metrics.jsonl.

    With `geometry`, each client also measures its local model's embedding.
    """
    started, number = time.perf_counter(), state.round + 1
    asked, dropped = attending(population.cfg, population.sizes, number)
    common = nest("weights", state.weights) | nest("shared", state.shared)
    exchange = Exchange(
        TRAINING, population, population.images(asked), common, {"geometry": geometry},
        round=number, states=client_states, check=population.check_update,
        group_size=_group_size(number, client_states, size_in_bytes(common)),
    ).run()  # fmt: skip
    reported = _update_model(population, state, exchange) if exchange.mean else {}
    state.round = number
    line = {
        "round": number,
        "clients": [client for client in asked if client not in exchange.missing],
        "dropped": dropped,
        "missing": exchange.missing,
        "images": exchange.sum.images,
        "train_seconds": time.perf_counter() - started,
        "client_seconds": sum((each["seconds"] for each in exchange.each.values()), 0.0),
        "bytes": exchange.bytes,
    }
    for name in ("loss", "quadruplet_share"):
        line[name] = reported[name].item() if name in reported else None
    if geometry and reported:
        line["local_embedding"] = dict(zip(GEOMETRY, reported["geometry"].tolist(), strict=True))
    return line


def _group_size(round_: int, client_states: ClientStates, model_bytes: int) -> int:
    """Client state is about as large as the model, so with it a message holds fewer clients.

    Only round 1 shows whether the method keeps any.
    """
    if client_states:
        return max(1, STATE_BYTES // model_bytes)
    return max(1, 8 * STATE_BYTES // model_bytes) if round_ == 1 else sys.maxsize


def _update_model(population: Population, state: ServerState, exchange: Exchange) -> Tensors:
    """Returns the means of what the clients reported."""
    cfg, weights = population.cfg, under("weights", exchange.mean)
    weights["counters"] = weights["counters"].round()
    weights["parameters"] = server_step(
        cfg.server, state.weights["parameters"], weights["parameters"], state.optimizer
    )
    state.weights = weights
    reported = under("reported", exchange.mean) | class_means(exchange.mean)
    with seeded(generator(cfg.seed, "merge", state.round + 1)):  # a user's term may draw
        for term in build_terms(cfg.method):
            term.merge(state.shared, reported, exchange.sum.images / int(population.sizes.sum()))
    return reported
