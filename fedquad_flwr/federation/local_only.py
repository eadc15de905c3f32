"""Was federating worth it? Each client trains alone, and says how its model compares."""

import copy
from dataclasses import replace
from typing import Any

from fedquad_flwr.evaluation.intervals import paired_interval
from fedquad_flwr.federation.server import FinalModel, Server
from fedquad_flwr.models.rebuilt import own_tensors
from fedquad_flwr.queries.catalogue import ALONE
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.tensors import nest


def local_only(server: Server, final: FinalModel, rounds: int) -> dict[int, dict[str, Any]]:
    """Each trains from the same start, for as many epochs as all the rounds together have.

    Returns each client's `local_only` entry of summary.json.
    """
    population, cfg, span = copy.copy(server.population), server.population.cfg, max(1, rounds)
    local = replace(cfg.local, epochs=max(1, rounds * cfg.local.epochs))
    population.cfg = replace(cfg, local=local, rounds=span)
    population.timeout = population.timeout and population.timeout * span
    sent = nest("weights", server.initial) | nest("federated", own_tensors(final.network))
    if final.centres is not None:
        sent["centres"] = final.centres
    by_site = "sites" in final.evaluation.summary
    exchange = Exchange(
        ALONE, population, population.images(population.with_images()), sent,
        {"span": span, "by_site": by_site, "readout": final.network.spec.readout},
        round=1, separately=population.link.simulated, group_size=1,
    ).run()  # fmt: skip
    everyone = population.describe()["test_images"]
    return {client: _scores(said, everyone) for client, said in sorted(exchange.each.items())}


def _scores(said: dict[str, Any], all_images: int) -> dict[str, Any]:
    """In percent. `gain` is federated minus alone, on the client's own test images."""
    images, alone, federated, both = (
        int(said[name]) for name in ("images", "alone", "federated", "both")
    )
    scores: dict[str, Any] = dict.fromkeys(("own", "all", "gain", "gain_interval"))
    if "alone_on_all" in said:
        scores["all"] = 100 * int(said["alone_on_all"]) / all_images
    if images:
        scores["own"], scores["gain"] = 100 * alone / images, 100 * (federated - alone) / images
        scores["gain_interval"] = list(paired_interval(federated - both, alone - both, images))
    return scores
