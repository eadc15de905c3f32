"""Settings that have no effect beside the others, so that typing one can be refused."""

from collections.abc import Iterator

from fedquad_flwr.config import private
from fedquad_flwr.config.keys import ANNOTATIONS
from fedquad_flwr.config.rules import OnlyFor, notes
from fedquad_flwr.config.schema import Config, PartitionConfig
from fedquad_flwr.errors import FedQuadError

TERMS_WITH_PARTNERS = ("FedQuad", "Quadruplet", "Triplet")
_MANIFEST_KEYS = [key for key in ANNOTATIONS if key.startswith(("data.images", "data.columns."))]
_READERS = {key: each.options for key, hint in ANNOTATIONS.items() for each in notes(hint, OnlyFor)}


def unused(cfg: Config) -> dict[str, str]:
    """Each key that this run would not read, and why."""
    return dict(_unused(cfg))


def refuse_unused(typed: set[str], by_run: list[dict[str, str]]) -> None:
    """In a sweep, it is enough that one of the runs reads a setting."""
    for key in sorted(typed):
        if all(key in reasons for reasons in by_run):
            raise FedQuadError(f"{key} would have no effect: {by_run[0][key]}")


def refuse_partition_of_sites(partition: PartitionConfig) -> None:
    """For a run that turns out to have sites as its clients."""
    if partition.name not in ("dirichlet", "sites"):
        typed = f"partition={partition.name}"
    elif partition.name == "dirichlet" and partition.alpha != PartitionConfig.alpha:
        typed = "partition.alpha"
    else:
        return
    raise FedQuadError(
        f"{typed} would have no effect: the sites are the clients. Leave it out, or in a "
        "simulation pool the sites with partition=pooled"
    )


def _unused(cfg: Config) -> Iterator[tuple[str, str]]:
    yield from private.unused(cfg)
    for key, readers in _READERS.items():
        group = key.partition(".")[0]
        if (chosen := getattr(cfg, group).name) not in readers:
            yield key, f"it is for {group}={' or '.join(readers)}, not {group}={chosen}"
    if not cfg.partition.label_noise:
        yield "partition.noisy_clients", "partition.label_noise is 0"
    kinds = [term["type"] for term in cfg.method["terms"].values()]
    # A user's own term, which is named with its module, may draw partners.
    if not any(kind in TERMS_WITH_PARTNERS or "." in kind for kind in kinds):
        for key in ("method.sampler", "method.mining"):
            yield key, f"{cfg.method['name']} draws no triplets or quadruplets"
    if cfg.model.frozen or cfg.model.backbone in ("cnn_gn", "resnet18_gn"):
        yield "model.bn_momentum", "this backbone trains no BatchNorm"
    if cfg.layers("local"):
        for key in ("eval.every", "eval.full"):
            yield key, "with local layers, only the last round has a whole model to score"
    if not cfg.eval.every:
        yield "eval.patience", "eval.every=0 scores the last round alone"
    if cfg.data.name in ("digits", "cifar10", "cifar100", "tiny_imagenet") and not cfg.data.path:
        for key in _MANIFEST_KEYS:
            yield key, f"data={cfg.data.name} has no manifest"
        if cfg.data.name != "digits":
            yield "data.test_fraction", f"data={cfg.data.name} has an official test set"
