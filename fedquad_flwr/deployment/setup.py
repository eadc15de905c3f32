"""What a `Server` needs for a run at real sites."""

import logging
from typing import Any

from fedquad_flwr.config.schema import Config
from fedquad_flwr.deployment.population import RemoteClients
from fedquad_flwr.deployment.registry import Registry
from fedquad_flwr.deployment.scorer import RemoteScorer
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.aggregation import check_no_way_around
from fedquad_flwr.federation.earlier import EarlierModel
from fedquad_flwr.federation.model import initial_replica, model_spec
from fedquad_flwr.methods.build import check_for_sites
from fedquad_flwr.models.backbones import find_weights, require_weights
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.messages import Link

log = logging.getLogger(__name__)


def set_up_deployment(
    cfg: Config, link: Link, record: dict[str, Any] | None, earlier: EarlierModel | None = None
) -> tuple[RemoteClients, RemoteScorer, Replica]:
    """Waits for the sites. `record` is the registry's, from a resumed run's checkpoint."""
    if cfg.eval.local_models:
        raise FedQuadError("eval.local_models needs pooled test images, so only a simulation")
    if cfg.faults.poisoned:
        raise FedQuadError("faults.poisoned makes clients send bad updates, so only a simulation")
    if cfg.partition.feature_skew or cfg.partition.label_noise:
        raise FedQuadError("partition.feature_skew and .label_noise are only for a simulation")
    if cfg.data.labelled < 1:
        raise FedQuadError("data.labelled hides labels, so only a simulation: sites have their own")
    if cfg.data.unseen_classes:
        raise FedQuadError("data.unseen_classes needs pooled test images, so only a simulation")
    check_for_sites(cfg.method)
    check_no_way_around(cfg)
    if cfg.data.path:
        log.warning("data.path is not used: each site names its own images")
    registry = Registry(cfg, link)
    if record:
        spec = ModelSpec.from_json(record["spec"])
        require_weights(spec.backbone, spec.weights, cfg.model.weights)
        registry.reassemble(spec, record)
    else:
        registry.weights = find_weights(cfg.model.backbone, cfg.model.weights)
        spec = registry.spec = model_spec(cfg, *registry.assemble())
        if earlier:
            spec = registry.spec = earlier.continued(spec)
    population = RemoteClients(cfg, registry, spec)
    return population, RemoteScorer(population), initial_replica(spec, cfg.seed, method=cfg.method)
