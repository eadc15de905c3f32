"""What tells runs apart, and how to name it."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from fedquad_flwr.config.keys import ANNOTATIONS, CIRCUMSTANCES
from fedquad_flwr.config.rules import OnlyFor, notes
from fedquad_flwr.report.runs import Run, lookup

Settings = dict[str, Any]

NO_EFFECT = (CIRCUMSTANCES - {"faults.quorum", "faults.round_timeout", "runtime.memory"}) | {
    "seed",
    "runtime.threads",  # changes rounding alone, and is worked out from each seed's split
}
PARTITION_KEYS = {  # each with the partitions that read it
    key: each.options
    for key, hint in ANNOTATIONS.items()
    for each in notes(hint, OnlyFor)
    if key.startswith("partition.")
}
DISTORTIONS = {"partition.feature_skew", "partition.label_noise", "partition.noisy_clients"}
# Shown whenever they differ, and in this order.
HEADLINE = (
    "data.name",
    "method.name",
    "clients",
    "participation",
    "partition.name",
    "partition.alpha",
    "partition.classes_per_client",
    "partition.path",
    "rounds",
    "privacy.epsilon",
    "privacy.unit",
)
# What a run found out rather than was told.
OBSERVED = ("mode", "precision", "test_images", "classes", "sites")
# A label shows only the value of these: "cifar10", not "data.name=cifar10".
NAMELESS = ("data.name", "method.name", "partition.name", "mode")
# Where the data lay and how it was read, which don't matter where `data.id` is the same.
WHEREABOUTS = ("data.path", "data.images", "data.columns.", "data.rules", "partition.path")


def applicable(config: Settings, by_site: bool) -> Settings:
    """The configuration, without the settings that a run like this never reads."""
    name = config["partition.name"]
    if by_site and name != "saved":
        name = "sites"
    unread = {key for key, readers in PARTITION_KEYS.items() if name not in readers}
    if config["clients"] == 1 and name not in ("sites", "saved"):  # it has everything, always
        unread |= {"partition.name", "participation", *PARTITION_KEYS.keys() - DISTORTIONS}
    if config.get("privacy.epsilon") is None:
        unread |= {"privacy.epsilon", "privacy.delta", "privacy.unit"}
    if config["server.name"] != "adam":
        unread |= {"server.beta2", "server.tau"}
    return {k: v for k, v in (config | {"partition.name": name}).items() if k not in unread}


def settings_of(run: Run) -> Settings:
    """All that bears on a run's result but its seed."""
    settings = {k: v for k, v in applicable(run.config, run.by_site).items() if k not in NO_EFFECT}
    settings |= {key: run.summary.get(key) for key in OBSERVED}
    settings |= {"classes": _listed(run.classes), "sites": _listed(run.site_names)}
    settings["eval.positive_class"] = lookup(run.summary, "binary", "positive")
    settings["data.id"] = run.data_id and "+".join(each[:8] for each in run.data_id.split("+"))
    settings["model.init_id"] = (settings.get("model.init_id") or "")[:8] or None
    if not run.data_id and not is_published(settings):
        settings["data.pixels"] = run.pixel_moments  # the best that is left to tell its data by
    if settings.get("partition.name") == "iid":
        settings |= {"partition.name": "dirichlet", "partition.alpha": math.inf}
    if "eval.calibration_share" in run.summary.get("filled_in", ()):
        settings["eval.calibration_share"] = None
    if settings["data.rules"] == 1 and is_published(settings):
        settings["eval.calibrate"] = True  # on published data, it changes no training image
    return settings


def aligned_settings(runs: Sequence[Run]) -> list[Settings]:
    """Each run's settings, in which the same data is described in the same way."""
    all_settings = [settings_of(run) for run in runs]
    # A run of format 1 without its checkpoint has no data.id. On published data it can take that
    # of another run with the same data settings.
    published = [each for each in all_settings if is_published(each)]
    keys = ("data.name", "data.size", "data.channels", "data.test_fraction", "data.range")
    known = {values_of(each, keys): each["data.id"] for each in published if each["data.id"]}
    for each in published:
        each["data.id"] = each["data.id"] or known.get(values_of(each, keys))
    first: dict[str, Settings] = {}
    for each in all_settings:
        if each["data.id"]:
            whereabouts = {key: each[key] for key in each if key.startswith(WHEREABOUTS)}
            each |= first.setdefault(each["data.id"], whereabouts)
    return all_settings


def is_published(settings: Settings) -> bool:
    """Whether the data and its split follow from the settings, with no file of the user's."""
    own_files = settings.get("data.path") or settings.get("partition.path")
    return not own_files and settings.get("mode") != "deployment"


def differing_keys(all_settings: Sequence[Settings]) -> tuple[list[str], list[str]]:
    """The swept keys, and those that differ too but merely follow from them."""
    swept: list[str] = []
    following = []
    for key in sorted({key for settings in all_settings for key in settings}, key=priority):
        if _kinds(all_settings, [key]) == 1:
            continue
        told = [each for each in swept if _may_stand_for(each, key)]
        if key in HEADLINE or _kinds(all_settings, [*told, key]) > _kinds(all_settings, told):
            swept.append(key)
        else:
            following.append(key)
    return swept, following


def _may_stand_for(swept: str, key: str) -> bool:
    """Whether naming `swept` is enough where `key` differs in step with it.

    Only a key of the data can stand for other data, and a method's key never for a scenario's.
    """
    if key.startswith("data."):
        return swept.startswith("data.") or swept in ("partition.path", "mode")
    return is_scenario(swept) or not is_scenario(key)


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
            name = key.removeprefix("method.")
            name = name if key == "partition.path" else name.removeprefix("partition.")
            parts.append(str(value) if key in NAMELESS else f"{name}={value}")
    return ", ".join(parts)


def _kinds(all_settings: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({values_of(settings, keys) for settings in all_settings})


def _listed(names: Sequence[str]) -> str | None:
    """Short enough for a heading, and still different for different names."""
    text = ", ".join(names)
    if len(text) <= 60:
        return text or None
    return f"{len(names):,} ({zlib.crc32(ascii(names).encode()):08x})"


def priority(key: str) -> tuple[int, bool, str]:
    """Keys that users choose come before those that are worked out from them."""
    if key in HEADLINE:
        return HEADLINE.index(key) - len(HEADLINE), False, key
    if key == "mode":
        return 0, False, key
    if key in ("data.id", "data.pixels", "model.init_id"):
        return 2, True, key
    derived = key in OBSERVED or key.startswith("method.terms")
    return 3 if derived else 1, not key.endswith(".name"), key
