"""Stored settings of an earlier format, as today's settings that mean the same."""

import copy
from dataclasses import asdict, is_dataclass
from typing import Any

from fedquad_flwr.config.schema import Config
from fedquad_flwr.config.unused import TERMS_WITH_PARTNERS

_SET_BY_MIGRATION = {"data.rules", "eval.calibrate", "method.first_visit"}
# The other keys that format 1 lacks. Their defaults mean what it did.
_ADDED = {
    *("data.private", "privacy.epsilon", "privacy.delta", "privacy.unit", "privacy.clip"),
    *("data.test_sites", "model.own_heads"),
    *("data.columns", "data.images", "data.labels", "data.range", "data.unseen_classes"),
    *("data.windows", "data.labelled", "data.unlabelled"),
    *("model.weights", "model.unit_length", "model.tuned_blocks"),
    *("eval.scores", "eval.calibration_share", "runtime.memory"),
    *("model.init", "model.init_id", "eval.personal", "mlflow", "wandb"),
    *("partition.feature_skew", "partition.label_noise", "partition.noisy_clients"),
    *("aggregator", "aggregator_settings", "transforms", "transform_settings", "faults.poisoned"),
}


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a run's config.yaml, in today's format.

    The file itself tells its format, since only format 1 lacks `data.rules`. So what is settled
    here stays settled when a resumed run writes its settings again.
    """
    if "rules" in stored.get("data", {}):
        return stored
    values = copy.deepcopy(stored)
    values.setdefault("data", {})["rules"] = 1
    values.setdefault("eval", {})["calibrate"] = False
    server = values.get("server", {})
    if server.get("name") == "average" and server.get("momentum"):
        server["name"] = "momentum"  # format 1 applied it, whatever the name
    method = values.get("method", {})
    for term in method.get("terms", {}).values():
        kind = _own_name(term["type"])
        if kind == "ModelContrast":
            term["first_visit"] = method["first_visit"] = "none"
        elif kind in TERMS_WITH_PARTNERS and term.get("distance") != "squared":
            term["distance"] = "euclidean"  # as any other word was read
    return values


def settings_of_format_1(cfg: Config) -> dict[str, Any]:
    """Those that name a sweep's folder, so that a command finds the one that it made before."""
    values, defaults = _two_levels(cfg), _two_levels(Config())
    for term in values["method.terms"].values():
        term.pop("first_visit", None)
    left_out = _SET_BY_MIGRATION | {key for key in _ADDED if values[key] == defaults[key]}
    return {key: value for key, value in values.items() if key not in left_out}


def _two_levels(cfg: Config) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for group, value in asdict(cfg).items():
        is_section = group == "method" or is_dataclass(getattr(cfg, group))
        values |= {f"{group}.{key}": value[key] for key in value} if is_section else {group: value}
    return values


def _own_name(type_: str) -> str:
    """A term of ours may be named with its module or without."""
    return type_.rpartition(".")[2] if type_.startswith("fedquad_flwr.methods.") else type_
