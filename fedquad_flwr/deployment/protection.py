"""What secure aggregation asks of a run's settings, and what the server says about it."""

import logging
from typing import Any

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
from fedquad_flwr.deployment.registry import Registry
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.aggregators import build_aggregator
from fedquad_flwr.federation.sampling import attending
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.unlabelled import waits_for_guesses
from fedquad_flwr.privacy.keys import fingerprint
from fedquad_flwr.privacy.pins import majority

log = logging.getLogger(__name__)


def check_sums_can_open(cfg: Config, registry: Registry) -> None:
    """Refuse at the start what would stop a round for good."""
    sites, roster = registry.sites, registry.group.roster
    unwilling = [site.name for site in sites if site.node is not None and not site.single_updates]
    if unwilling and not build_aggregator(cfg).mergeable:
        raise FedQuadError(
            f"aggregator={cfg.aggregator} needs each site's own update, and {some(unwilling)} "
            "send theirs only into a sum. Their operators can allow it with single-updates = true"
        )
    sizes = np.array([site.train_images for site in sites])
    waiting = waits_for_guesses(build_terms(cfg.method), {}, cfg.rounds)
    idle = {c for c, site in enumerate(sites) if waiting and sizes[c] and not site.has_labels}
    varies = cfg.faults.dropout or (idle and cfg.participation < 1)
    for round_ in range(1, cfg.rounds + 1 if varies else min(cfg.rounds, 1) + 1):
        if 0 < (count := len(set(attending(cfg, sizes, round_)[0]) - idle)) < majority(roster):
            raise FedQuadError(
                f"round {round_} would have {count} of the {len(roster)} sites, and opening a sum "
                f"takes {majority(roster)}: see participation, faults.dropout and data.test_sites"
                + ". Sites without labels aren't counted"
                * bool(idle)
            )


def describe_protection(cfg: Config, registry: Registry) -> dict[str, Any]:
    """The entry `secure_aggregation` of summary.json."""
    roster = registry.group.roster
    return {
        "fingerprint": fingerprint(roster),
        "sites": len(roster),
        "fewest_sites": majority(roster),
        "single_updates": not build_aggregator(cfg).mergeable,
    }


def log_protection(cfg: Config, registry: Registry) -> None:
    found = describe_protection(cfg, registry)
    log.info(
        "sums are masked, and opening one takes %d of the %d sites. Their fingerprint is %s",
        found["fewest_sites"], found["sites"], found["fingerprint"],
    )  # fmt: skip
    if found["single_updates"]:
        log.warning("aggregator=%s sees each site's update, as the sites allow", cfg.aggregator)
    elif cfg.transforms:
        log.warning("transforms save no bytes at real sites, since masked updates don't compress")
    if found["fewest_sites"] == 2:
        when = "With two sites" if found["sites"] == 2 else "In a round of two sites"
        stop = ", and a dropout stops the run until it is resumed" * (found["sites"] == 2)
        level = logging.WARNING if stop else logging.INFO
        log.log(level, "%s, each can derive the other's update from the model%s", when, stop)
