"""Impossible values are refused here, once, before anything starts."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import reduce
from typing import Any

from fedquad_flwr.config.schema import ColumnsConfig, Config
from fedquad_flwr.errors import FedQuadError

Rule = tuple[str, Callable[[Any], bool]]


def _one_of(*choices: str) -> Rule:
    return "one of " + ", ".join(choices), choices.__contains__


def _number(wording: str, test: Callable[[float], bool]) -> Rule:
    return wording, lambda value: type(value) in (int, float) and test(value)


def _between(low: int, high: int) -> Rule:
    return _number(f"from {low} to {high:,}", lambda x: low <= x <= high)


def _is_range(values: list[float]) -> bool:
    return len(values) == 2 and -math.inf < values[0] < values[1] < math.inf


def _are_scores(names: list[str]) -> bool:
    return bool(names) and all(name in ("head", "knn", "probe") for name in names)


_HEADING: Rule = ("a column's heading, or none", lambda text: bool(text.strip()))
_POSITIVE = _number("a number above 0", lambda x: 0 < x < math.inf)
_NOT_NEGATIVE = _number("a number, 0 or more", lambda x: 0 <= x < math.inf)
_SHARE = _number("above 0 and at most 1", lambda x: 0 < x <= 1)
_BELOW_ONE = _number("at least 0 and below 1", lambda x: 0 <= x < 1)

RULES: dict[str, Rule] = {
    "clients": _between(1, 1_000_000),
    "participation": _SHARE,
    "rounds": _between(0, 1_000_000),
    "seed": _between(0, 2**63 - 1),
    "method.sampler": _one_of("batch", "offline"),
    "method.mining": _one_of("random", "semihard", "hard"),
    "method.distance": _one_of("euclidean", "squared"),
    "method.first_visit": _one_of("untrained", "none"),
    "method.beta": _NOT_NEGATIVE,
    "method.mu": _NOT_NEGATIVE,
    "method.m1": _NOT_NEGATIVE,
    "method.m2": _NOT_NEGATIVE,
    "method.temperature": _POSITIVE,
    "method.threshold": _between(-1, 1),
    "data.test_fraction": _BELOW_ONE,
    "data.range": ("two numbers as [LOW,HIGH], the first below the second", _is_range),
    "data.rules": _between(1, 2),
    **{f"data.columns.{each.name}": _HEADING for each in fields(ColumnsConfig)},
    "partition.alpha": _number("above 0 (inf is IID)", lambda x: x > 0),
    "partition.classes_per_client": _POSITIVE,
    "model.embedding": _between(1, 8192),
    "model.bn_momentum": _SHARE,
    "model.readout": _one_of("none", "plain", "mirrored"),
    "local.schedule": _one_of("constant", "decay"),
    "local.epochs": _between(1, 100_000),
    "local.batch_size": _between(1, 65_536),
    "local.lr": _POSITIVE,
    "local.optimizer": _one_of("adam", "sgd"),
    "local.momentum": _BELOW_ONE,
    "local.weight_decay": _NOT_NEGATIVE,
    "local.batching": _one_of("pairs", "shuffle"),
    "local.augment": _one_of("none", "flip", "flip_crop"),
    "server.name": _one_of("average", "momentum", "adam"),
    "server.lr": _POSITIVE,
    "server.momentum": _BELOW_ONE,
    "server.beta2": _BELOW_ONE,
    "server.tau": _POSITIVE,
    "eval.every": _NOT_NEGATIVE,
    "eval.validation": _BELOW_ONE,
    "eval.patience": _POSITIVE,
    "eval.scores": ("a list of one or more of head, knn, probe", _are_scores),
    "eval.calibration_share": _number("from 0 to 0.5", lambda x: 0 <= x <= 0.5),
    "runtime.nodes": _between(1, 100_000),
    "runtime.threads": _between(1, 1024),
    "runtime.device": _one_of("auto", "cpu", "cuda"),
    "runtime.precision": _one_of("auto", "fp32", "bf16"),
    "faults.dropout": _BELOW_ONE,
    "faults.quorum": _SHARE,
    "faults.round_timeout": _POSITIVE,
    "faults.connect_timeout": _POSITIVE,
    "privacy.min_class_count": _NOT_NEGATIVE,
}


def check(cfg: Config) -> None:
    for key, (wording, test) in RULES.items():
        group, _, name = key.partition(".")
        if group == "method":  # untyped, so null is a value like any other
            value, given = cfg.method.get(name), name in cfg.method
        else:
            value = reduce(getattr, key.split("."), cfg)
            given = value is not None
        if given and not test(value):
            raise FedQuadError(f"{key} must be {wording}, not {value!r}")
    terms = cfg.method.get("terms")
    if not isinstance(terms, dict) or not terms:
        raise FedQuadError("method.terms must name at least one term")
    for name, term in terms.items():
        if not isinstance(term, dict) or not isinstance(term.get("type"), str):
            raise FedQuadError(f"method.terms.{name} needs a `type`, the name of a Term class")
        if not _NOT_NEGATIVE[1](term.get("weight", 1)):
            raise FedQuadError(f"method.terms.{name}.weight must be {_NOT_NEGATIVE[0]}")
    if cfg.method["mining"] != "random" and cfg.method["sampler"] == "offline":
        raise FedQuadError("method.mining looks within a batch, so it needs method.sampler=batch")
    if cfg.model.whiten and (cfg.model.backbone != "cnn" or cfg.model.frozen):
        raise FedQuadError("model.whiten=true needs model.backbone=cnn and model.frozen=false")
    if cfg.eval.patience and not cfg.eval.validation:
        raise FedQuadError("eval.patience stops on a validation split: set eval.validation=0.1")
