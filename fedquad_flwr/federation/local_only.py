"""Was federating worth it? Each client's model from its own images alone."""

import copy
from dataclasses import replace

import numpy as np

from fedquad_flwr.federation.closed_form import with_read_out
from fedquad_flwr.federation.server import Server
from fedquad_flwr.queries.catalogue import TRAINING
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.tensors import nest, under

LOCAL_ONLY = replace(TRAINING, title="local-only", quorum=False, failure="could not train alone")


def local_only(server: Server, rounds: int) -> dict[int, dict[str, float | None]]:
    """Each trains from the same start, for as many epochs as all the rounds together have."""
    population, cfg, span = copy.copy(server.population), server.population.cfg, max(1, rounds)
    local = replace(cfg.local, epochs=max(1, rounds * cfg.local.epochs))
    population.cfg = replace(cfg, local=local, rounds=span)
    population.timeout = population.timeout and population.timeout * span
    images = population.images(np.flatnonzero(population.sizes).tolist())
    exchange = Exchange(
        LOCAL_ONLY, population, images, nest("weights", server.initial), {"span": span},
        round=1, separately=True, group_size=1,
    ).run()  # fmt: skip
    scores = {}
    for client, update in sorted(exchange.updates.items()):
        model, _ = with_read_out(
            server.population, server.model(under("weights", update)), [client]
        )
        scores[client] = server.scorer.score_local(model, client)
    return scores
