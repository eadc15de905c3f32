"""Impossible values are refused here, once, before anything starts."""

import math
import re
from dataclasses import fields
from functools import reduce

from fedquad_flwr.config.rules import NOT_NEGATIVE, POSITIVE, Rule, between, number, one_of
from fedquad_flwr.config.schema import METHOD_KEYS, ColumnsConfig, Config
from fedquad_flwr.errors import FedQuadError

_SHARE = number("above 0 and at most 1", lambda x: 0 < x <= 1)
_BELOW_ONE = number("at least 0 and below 1", lambda x: 0 <= x < 1)
_HEADING = Rule("a column's heading, or none", lambda text: bool(text.strip()))
_RANGE = Rule(
    "two numbers as [LOW,HIGH], the first below the second",
    lambda values: len(values) == 2 and -math.inf < values[0] < values[1] < math.inf,
)
_SCORES = Rule(
    "a list of some of head, knn, probe",
    lambda names: all(name in ("head", "knn", "probe") for name in names),
)
_BACKBONE = Rule(
    "cnn, resnet18, resnet18_gn or timm/NAME",
    lambda name: bool(re.fullmatch(r"cnn|resnet18(_gn)?|timm/[\w.-]+", name)),
)

RULES: dict[str, Rule] = {
    "clients": between(1, 1_000_000),
    "participation": _SHARE,
    "rounds": between(0, 1_000_000),
    "seed": between(0, 2**63 - 1),
    "method.name": Rule("text", lambda name: isinstance(name, str)),
    "method.sampler": one_of("batch", "offline"),
    "method.mining": one_of("random", "semihard", "hard"),
    "method.distance": one_of("euclidean", "squared"),
    "method.first_visit": one_of("untrained", "none"),
    "method.beta": NOT_NEGATIVE,
    "method.mu": NOT_NEGATIVE,
    "method.m1": NOT_NEGATIVE,
    "method.m2": NOT_NEGATIVE,
    "method.temperature": POSITIVE,
    "method.threshold": between(-1, 1),
    "data.test_fraction": _BELOW_ONE,
    "data.range": _RANGE,
    "data.rules": between(1, 2),
    **{f"data.columns.{each.name}": _HEADING for each in fields(ColumnsConfig)},
    "partition.name": one_of("dirichlet", "pooled", "iid", "classes", "quantity", "sites", "saved"),
    "partition.alpha": number("above 0 (inf is IID)", lambda x: x > 0),
    "partition.classes_per_client": POSITIVE,
    "model.backbone": _BACKBONE,
    "model.embedding": between(1, 8192),
    "model.bn_momentum": _SHARE,
    "model.readout": one_of("none", "plain", "mirrored"),
    "local.schedule": one_of("constant", "decay"),
    "local.epochs": between(1, 100_000),
    "local.batch_size": between(1, 65_536),
    "local.lr": POSITIVE,
    "local.optimizer": one_of("adam", "sgd"),
    "local.momentum": _BELOW_ONE,
    "local.weight_decay": NOT_NEGATIVE,
    "local.batching": one_of("pairs", "shuffle"),
    "local.augment": one_of("none", "flip", "flip_crop"),
    "server.name": one_of("average", "momentum", "adam"),
    "server.lr": POSITIVE,
    "server.momentum": _BELOW_ONE,
    "server.beta2": _BELOW_ONE,
    "server.tau": POSITIVE,
    "eval.every": NOT_NEGATIVE,
    "eval.validation": _BELOW_ONE,
    "eval.patience": POSITIVE,
    "eval.scores": _SCORES,
    "eval.calibration_share": number("from 0 to 0.5", lambda x: 0 <= x <= 0.5),
    "runtime.nodes": between(1, 100_000),
    "runtime.threads": between(1, 1024),
    "runtime.memory": POSITIVE,
    "runtime.device": one_of("auto", "cpu", "cuda", "mps"),
    "runtime.precision": one_of("auto", "fp32", "bf16"),
    "faults.dropout": _BELOW_ONE,
    "faults.quorum": _SHARE,
    "faults.round_timeout": POSITIVE,
    "faults.connect_timeout": POSITIVE,
    "privacy.min_class_count": NOT_NEGATIVE,
}


def check(cfg: Config) -> None:
    for name in METHOD_KEYS:
        if name not in cfg.method:
            raise FedQuadError(f"the method needs a method.{name}")
    for key, rule in RULES.items():
        group, _, name = key.partition(".")
        if group == "method":  # untyped, so null is a value like any other
            value, given = cfg.method.get(name), name in cfg.method
        else:
            value = reduce(getattr, key.split("."), cfg)
            given = value is not None
        if given:
            rule.check(key, value)
    terms = cfg.method.get("terms")
    if not isinstance(terms, dict) or not terms:
        raise FedQuadError("method.terms must name at least one term")
    for name, term in terms.items():
        if not isinstance(term, dict) or not isinstance(term.get("type"), str):
            raise FedQuadError(f"method.terms.{name} needs a `type`, the name of a Term class")
        NOT_NEGATIVE.check(f"method.terms.{name}.weight", term.get("weight", 1))
    if cfg.method["mining"] != "random" and cfg.method["sampler"] == "offline":
        raise FedQuadError("method.mining looks within a batch, so it needs method.sampler=batch")
    if cfg.model.whiten and (cfg.model.backbone != "cnn" or cfg.model.frozen):
        raise FedQuadError("model.whiten=true needs model.backbone=cnn and model.frozen=false")
    if cfg.eval.patience and not cfg.eval.validation:
        raise FedQuadError("eval.patience stops on a validation split: set eval.validation=0.1")
