"""Was federating worth it? Each client's model from its own images alone."""

import logging
from dataclasses import replace

import numpy as np

from fedquad_flwr.federation.messages import Link, Reply, Task
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.surveys import solved
from fedquad_flwr.tensors import Tensors, nest, under

log = logging.getLogger(__name__)


def local_only(
    population: Population, link: Link, initial: Tensors, rounds: int
) -> dict[int, dict[str, float | None]]:
    """Each trains from the same start, for as many epochs as all the rounds together have."""
    local = replace(population.cfg.local, epochs=max(1, rounds * population.cfg.local.epochs))
    cfg = replace(population.cfg, local=local, rounds=max(1, rounds))
    details = {"planned": int(population.sizes.sum()), "geometry": False, "span": cfg.rounds}
    clients = np.flatnonzero(population.sizes).tolist()
    tasks = (
        population.address(
            Task(
                "train", cfg, population.spec, 1, [client], dict(details), nest("weights", initial)
            )
        )
        for client in clients
    )
    timeout = population.timeout and population.timeout * cfg.rounds
    replies = {
        task.clients[0]: reply for task, reply in link.exchange(filter(None, tasks), timeout)
    }
    scores = {}
    for client in clients:
        reply = replies.get(client, Reply(error="not connected"))
        if weights := under("update/weights", reply.tensors):
            with solved(population, link, weights, [client], {}) as shipped:
                scores[client] = population.score_alone(client, shipped)
        else:
            why = reply.error or reply.details.get("outcomes")
            log.warning("%s could not train alone: %s", population.name(client), why)
    return scores
