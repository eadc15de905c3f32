"""Whether a site accepts a task. This reads the task's settings, and imports nothing they name.

A stock SuperNode runs the server's own code, so only `fedquad site` gains from these checks.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedquad_flwr.config.limits import MAX_CLASSES, MAX_IMAGES
from fedquad_flwr.config.rules import between
from fedquad_flwr.config.schema import ColumnsConfig, check_shape
from fedquad_flwr.data.cache import cache_root
from fedquad_flwr.data.splits.calibration_images import SITE_MIN_CLASS_COUNT
from fedquad_flwr.deployment.node_config import SITE_FILE, Refusal, SiteSettings
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.sampling import MOST_THREADS
from fedquad_flwr.hardware import cores
from fedquad_flwr.queries.messages import Task

RECOMMENDED_BACKBONES = (
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
)
MOST_PARTS = 16  # terms and transforms together; each may keep a copy of the model
MOST_HELD_OUT = 0.5  # more would let a server narrow training down to a few images
GB = 10**9


def check_task(task: Task, settings: SiteSettings) -> None:
    """Raises a `Refusal` that names the setting, and what the site's operator could change."""
    try:
        task.cfg.check()
        if spec := task.spec:
            check_shape(spec.size, spec.channels)
            # Under a solved head, the embedding has a value for each class.
            between(1, MAX_CLASSES).check("the model's embedding", spec.embedding)
            between(1, MAX_CLASSES).check("the model's number of classes", len(spec.classes))
    except FedQuadError as error:  # it holds nothing but the server's own words
        raise Refusal(str(error)) from error
    _check_names(task, settings)
    # A higher threshold could leave one site's images alone in a sum.
    if (asked := task.cfg.privacy.min_class_count) > max(
        SITE_MIN_CLASS_COUNT, settings.min_class_count
    ):
        raise _not_accepted([f"privacy.min_class_count={asked}"], {"min-class-count": asked})
    for reason in _excesses(task, settings):
        raise Refusal(reason)
    if room_on_disk(settings) < 0:
        raise out_of_room(settings)


def room_on_disk(settings: SiteSettings) -> int:
    """The bytes that the site may still store. Each way to read the images has its own copy."""
    return settings.disk * GB - sum(map(_bytes_under, (cache_root(None), settings.output)))


def out_of_room(settings: SiteSettings) -> Refusal:
    return Refusal(
        f"it would hold more than {settings.disk} GB of decoded images, models and state. Lower "
        f"data.size, or have its operator empty its cache or raise `disk` in its {SITE_FILE}"
    )


def foreign_columns(asked: ColumnsConfig, settings: SiteSettings) -> Refusal:
    """Any role counts, since a column that is given one role is no longer read in another."""
    chosen = {r: name for r, name in asdict(asked).items() if name and r not in settings.columns}
    return _not_accepted(
        [f"data.columns.{role}={name!r}" for role, name in chosen.items()],
        {f"{role}-column": name for role, name in chosen.items()},
    )


def _not_accepted(what: list[str], lines: dict[str, Any]) -> Refusal:
    toml = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in lines.items())
    return Refusal(
        f"it does not accept {', '.join(what)}. "
        f"If its operator agrees, they add to its {SITE_FILE}: {' and '.join(toml)}"
    )


def _check_names(task: Task, settings: SiteSettings) -> None:
    """All that is missing is named at once, so that one edit of the site's file will do."""
    backbones = [
        ("model.backbone", model.backbone) for model in (task.cfg.model, task.spec) if model
    ]
    foreign = {
        "plugins": _unlisted(list(_parts(task)), settings.plugins),
        "backbones": _unlisted(backbones, (*RECOMMENDED_BACKBONES, *settings.backbones)),
    }
    if any(foreign.values()):  # its present lists are its own business, and are not quoted
        raise _not_accepted(
            [f"{key}={name!r}" for found in foreign.values() for name, key in found.items()],
            {listing: [*found] for listing, found in foreign.items() if found},
        )


def _unlisted(named: list[tuple[str, Any]], listed: tuple[str, ...]) -> dict[str, str]:
    """The names that could lead outside FedQuad's own parts, each with the key that gives it.

    A plain word is only ever looked up among our own. Any other name must be listed whole, even
    one in our own package, whose modules also hold all that they import.
    """
    return {
        str(name): key
        for key, name in named
        if not (type(name) is str and (re.fullmatch(r"[\w -]*", name) or name in listed))
    }


def _parts(task: Task) -> Iterator[tuple[str, Any]]:
    """Each part's name, and all text in its settings, which a plug-in may import or open."""
    cfg = task.cfg
    yield "aggregator", cfg.aggregator
    yield from (("transforms", name) for name in cfg.transforms)
    yield from _texts("aggregator_settings", cfg.aggregator_settings)
    yield from _texts("transform_settings", cfg.transform_settings)
    for name, term in cfg.method["terms"].items():
        yield from _texts(f"method.terms.{name}", term)


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _texts(key, name)
            yield from _texts(f"{key}.{name}", each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(key, each)
    elif isinstance(value, str):
        yield key, value


def _excesses(task: Task, settings: SiteSettings) -> Iterator[str]:
    """A reason for each setting that would expose the site's images or exhaust its machine."""
    cfg, most_threads = task.cfg, max(cores(), MOST_THREADS)
    if cfg.faults.poisoned or task.details.get("poisoned"):
        yield "faults.poisoned would magnify its update, and is only for a simulation"
    shares = {"data.test_fraction": cfg.data.test_fraction, "eval.validation": cfg.eval.validation}
    for key, share in shares.items():
        if share > MOST_HELD_OUT:
            yield f"{key}={share} leaves it too few images to train on: use {MOST_HELD_OUT} or less"
    if task.details.get("planned", 0) > MAX_IMAGES:  # small sites' terms would round to zero
        yield f"a sum is of {MAX_IMAGES:,} images at most"
    if len(cfg.method["terms"]) + len(cfg.transforms) > MOST_PARTS:
        yield f"it takes at most {MOST_PARTS} terms and transforms"
    if not settings.threads and (cfg.runtime.threads or 1) > most_threads:
        yield f"runtime.threads={cfg.runtime.threads} is above its limit of {most_threads}"


def _bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another site that shares the folder has just removed it
                total += Path(parent, name).lstat().st_size
    return total
