"""What a `Server` needs for a simulation."""

from typing import Any

from fedquad_flwr.client.device import choose_device, choose_precision
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.splits.partition import Split
from fedquad_flwr.evaluation.feature_cache import FeatureCache
from fedquad_flwr.evaluation.probe import check_probe
from fedquad_flwr.federation.earlier import EarlierModel
from fedquad_flwr.federation.model import initial_replica, model_spec
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.messages import Link
from fedquad_flwr.simulation.population import VirtualClients
from fedquad_flwr.simulation.scorer import PooledScorer


def set_up_simulation(
    cfg: Config,
    split: Split,
    link: Link,
    record: dict[str, Any] | None = None,
    earlier: EarlierModel | None = None,
) -> tuple[VirtualClients, PooledScorer, Replica]:
    """`record` is the population's, from the checkpoint of a run that goes on."""
    dataset = split.dataset
    _, size, _, channels = dataset.train.pixels.shape
    spec = model_spec(
        cfg, dataset.classes, size, channels, dataset.moments, dataset.range, dataset.target
    )
    if earlier:
        spec = earlier.continued(spec, dataset.unseen_classes)
    if "probe" in cfg.eval.scores:
        check_probe(len(spec.classes), spec.embedding)
    scorer = PooledScorer(cfg, split)
    # The server of a cluster may have other hardware than its workers.
    device = "cpu" if cfg.runtime.device == "cpu" else choose_device("auto")
    bf16 = choose_precision(cfg.runtime.precision, device) == "bf16"
    replica = initial_replica(spec, cfg.seed, device, bf16, cfg.method)
    replica.network.cache = FeatureCache(dataset.folder.parent)
    return VirtualClients(cfg, split, link, replica.network, record), scorer, replica
