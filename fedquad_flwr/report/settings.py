"""What tells runs apart, and how to name it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fedquad_flwr.report.runs import Run

Settings = dict[str, Any]

NO_EFFECT = {
    "seed",
    "output",
    "resume",
    "tensorboard",
    "data.cache",
    "runtime.nodes",
    "runtime.ray_address",
    "runtime.threads",  # changes rounding alone, and is worked out from each seed's split
    "faults.connect_timeout",
}
PARTITION_KEYS = {
    "dirichlet": "partition.alpha",
    "pooled": "partition.alpha",
    "quantity": "partition.alpha",
    "classes": "partition.classes_per_client",
    "saved": "partition.path",
}
# Shown whenever they differ, and in this order.
HEADLINE = (
    "data.name",
    "method.name",
    "clients",
    "participation",
    "partition.name",
    "partition.alpha",
    "partition.classes_per_client",
    "rounds",
)
# What a run found out rather than was told.
OBSERVED = ("mode", "precision", "test_images", "classes", "sites")
NAMELESS = ("data.name", "method.name", "partition.name", "mode")


def settings_of(run: Run) -> Settings:
    """All that bears on a run's result but its seed."""
    config = run.config
    settings = {
        key: value
        for key, value in config.items()
        if key not in NO_EFFECT and not key.startswith("partition.")
    }
    name = config.get("partition.name", "")
    if run.deployed or (run.site_names and name == "dirichlet"):
        settings["partition.name"] = "sites"
    elif config.get("clients") == 1:
        pass  # the one client has everything, whatever the partition
    elif name == "iid":
        settings |= {"partition.name": "dirichlet", "partition.alpha": math.inf}
    else:
        settings["partition.name"] = name
        if name in PARTITION_KEYS:
            settings[PARTITION_KEYS[name]] = config.get(PARTITION_KEYS[name])
    observed = {key: run.summary.get(key) for key in OBSERVED}
    names = {"classes": ", ".join(run.classes), "sites": ", ".join(run.site_names) or None}
    return settings | observed | names


def differing_keys(all_settings: Sequence[Settings]) -> tuple[list[str], list[str]]:
    """The swept keys, and those that differ too but merely follow from them."""
    swept: list[str] = []
    following = []
    for key in sorted({key for settings in all_settings for key in settings}, key=_priority):
        values = {settings.get(key) for settings in all_settings}
        if len(values) == 1:
            continue
        adds = _kinds(all_settings, [*swept, key]) > _kinds(all_settings, swept)
        if adds or (key in HEADLINE and len(values - {None}) > 1):
            swept.append(key)
        else:
            following.append(key)
    return swept, following


def is_scenario(key: str) -> bool:
    """Whether a key sets the problem (a column of a table) rather than the way to solve it."""
    groups = ("data", "partition", "faults", "clients", "participation", "rounds")
    return key.split(".")[0] in groups or key in ("mode", "test_images", "classes", "sites")


def values_of(settings: Settings, keys: Iterable[str]) -> tuple[Any, ...]:
    return tuple(settings.get(key) for key in keys)


def order(settings: Settings, keys: Iterable[str]) -> list[tuple[int, Any]]:
    """A sort key: numbers by size, and alpha from IID to the most skewed."""
    ranks: list[tuple[int, Any]] = []
    for key in keys:
        value = settings.get(key)
        if isinstance(value, int | float):
            ranks.append((1, -value if key == "partition.alpha" else value))
        else:
            ranks.append((0, 0) if value is None else (2, str(value)))
    return ranks


def label(settings: Settings, keys: Iterable[str]) -> str:
    """Such as "fedquad, beta=0.5"."""
    parts = []
    for key in keys:
        value = settings.get(key)
        if key == "partition.alpha" and value == math.inf:
            parts.append("IID")
        elif key == "clients" and value == 1:
            parts.append("centralised")
        elif value is not None:
            name = key.removeprefix("method.").removeprefix("partition.")
            parts.append(str(value) if key in NAMELESS else f"{name}={value}")
    return ", ".join(parts)


def _kinds(all_settings: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({values_of(settings, keys) for settings in all_settings})


def _priority(key: str) -> tuple[int, bool, str]:
    """Keys that users choose come before those that are worked out from them."""
    if key in HEADLINE:
        return HEADLINE.index(key) - len(HEADLINE), False, key
    if key == "mode":
        return 0, False, key
    derived = key in OBSERVED or key.startswith("method.terms")
    return 1 + derived, not key.endswith(".name"), key
