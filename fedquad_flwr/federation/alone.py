"""Was federating worth it? Each client's model from its own images alone."""

from dataclasses import replace

import numpy as np

from fedquad_flwr.federation.messages import Link, Task
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.surveys import solved
from fedquad_flwr.tensors import Tensors, nest, under


def local_only(
    population: Population, link: Link, initial: Tensors, rounds: int
) -> dict[int, dict[str, float | None]]:
    """Each trains from the same start, for as many epochs as all the rounds together have."""
    local = replace(population.cfg.local, epochs=max(1, rounds * population.cfg.local.epochs))
    cfg = replace(population.cfg, local=local, rounds=1)
    details = {"planned": int(population.sizes.sum()), "geometry": False}
    tasks = (
        population.address(
            Task(
                "train", cfg, population.spec, 1, [client], dict(details), nest("weights", initial)
            )
        )
        for client in np.flatnonzero(population.sizes).tolist()
    )
    timeout = population.timeout and population.timeout * max(1, rounds)
    trained = {
        task.clients[0]: under("update/weights", reply.tensors)
        for task, reply in link.exchange(filter(None, tasks), timeout)
    }
    scores = {}
    for client, weights in sorted(trained.items()):
        if weights:
            with solved(population, link, weights, [client], {}) as shipped:
                scores[client] = population.score_alone(client, shipped)
    return scores
