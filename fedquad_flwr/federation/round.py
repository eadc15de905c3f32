"""One round at the server: sample the clients, have them train, and make the new model."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from fedquad_flwr.client.encoding import Decoder
from fedquad_flwr.client.transforms import build_transforms
from fedquad_flwr.config.schema import Config
from fedquad_flwr.federation.aggregation import aggregate
from fedquad_flwr.federation.aggregators import Aggregator, build_aggregator
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.sampling import attending, poisoned
from fedquad_flwr.federation.server_optimizer import server_step
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.term import ServerRound
from fedquad_flwr.methods.unlabelled import waits_for_guesses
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
    started, number, cfg = time.perf_counter(), state.round + 1, population.cfg
    asked, dropped = attending(cfg, population.sizes, number)
    if waits_for_guesses(build_terms(cfg.method), state.shared, cfg.rounds):
        asked = list(population.labelled_images(asked))
    aggregator, chain = build_aggregator(cfg), build_transforms(cfg)
    common = nest("weights", state.weights) | nest("shared", state.shared)
    bad = sorted(poisoned(cfg, population.sizes).intersection(asked))
    apart = not aggregator.mergeable or _needs_each_client(cfg)
    bulky = bool(client_states or chain) or apart
    # Where no layer is shared, each client's state holds a model of unknown size.
    model_bytes = size_in_bytes(common) if size_in_bytes(state.weights) else STATE_BYTES
    exchange = Exchange(
        TRAINING, population, population.images(asked), common,
        {"geometry": geometry, "poisoned": bad, "encoded": bool(chain)},
        round=number, states=client_states, check=population.check_update,
        group_size=group_size(number, bulky, model_bytes),
        separately=apart,
        decode=Decoder(chain, state.weights["parameters"]) if chain else None,
    ).run()  # fmt: skip
    reported = _update_model(population, state, exchange, aggregator) if exchange.mean else {}
    state.round = number
    line = {
        "round": number,
        "clients": [client for client in asked if client not in exchange.missing],
        "dropped": dropped,
        "missing": exchange.missing,
        **({"poisoned": bad} if cfg.faults.poisoned else {}),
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


def group_size(round_: int, bulky: bool, model_bytes: int) -> int:
    """A message holds fewer clients if each is `bulky`, with state or an update that isn't summed.

    Either is about as large as the model. Only round 1 shows whether the method keeps any state.
    """
    if bulky:
        return max(1, STATE_BYTES // model_bytes)
    return max(1, 8 * STATE_BYTES // model_bytes) if round_ == 1 else sys.maxsize


def _update_model(
    population: Population, state: ServerState, exchange: Exchange, aggregator: Aggregator
) -> Tensors:
    """Returns the means of what the clients reported."""
    weights = aggregate(aggregator, exchange, state.weights)
    reported = under("reported", exchange.mean) | class_means(exchange.mean)
    share = exchange.sum.images / int(population.sizes.sum())
    each = _each_client(exchange) if _needs_each_client(population.cfg) else {}
    move_model(population.cfg, state, weights, reported, share, each)
    return reported


def move_model(
    cfg: Config,
    state: ServerState,
    weights: Tensors | None,
    reported: Tensors,
    share: float,
    each: Tensors | None = None,
) -> None:
    """From the clients' combined `weights`, unless the model is to stay, and their reports."""
    before = state.weights["parameters"]
    with seeded(generator(cfg.seed, "merge", state.round + 1)):  # a user's term may draw
        for name, term in zip(cfg.method["terms"], build_terms(cfg.method), strict=True):
            own = each if each and term.needs_each_client else {}
            term.merge(state.shared, reported | own, share)
            if weights:
                kept = under(f"terms/{name}", state.optimizer)
                round_ = ServerRound(before, reported, share, kept)
                weights["parameters"] = term.server_step(weights["parameters"], round_)
                state.optimizer |= nest(f"terms/{name}", kept)
    if weights:
        weights["counters"] = weights["counters"].round()
        average = weights["parameters"]
        weights["parameters"] = server_step(cfg.server, before, average, state.optimizer)
        state.weights = weights
        with seeded(generator(cfg.seed, "follow", state.round + 1)):
            for term in build_terms(cfg.method):
                term.follow(state.shared, weights)


def _needs_each_client(cfg: Config) -> bool:
    return any(term.needs_each_client for term in build_terms(cfg.method))


def _each_client(exchange: Exchange) -> Tensors:
    """The means by class of those who reported them, stacked in the clients' order."""
    found = [class_means(update) for _, update in sorted(exchange.updates.items())]
    return {
        f"each/{name}": torch.stack([means[name] for means in found if name in means])
        for name in class_means(exchange.mean)
    }
