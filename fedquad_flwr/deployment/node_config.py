"""What a site's own operator decides: in the site's file, or in a SuperNode's --node-config."""

import logging
import os
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from fedquad_flwr.config.rules import POSITIVE, Rule, between, one_of
from fedquad_flwr.config.schema import ColumnsConfig
from fedquad_flwr.errors import FedQuadError

SITE_FILE = "site.toml"


class Refusal(FedQuadError):
    """An error worded for the server: it names no file."""


@dataclass(frozen=True)
class SiteSettings:
    """docs/site.md says what each setting means."""

    data_path: Path
    output: Path
    home: Path  # holds the site's masking key, its pins, its ledger and its log
    name: str | None = None
    threads: int | None = None
    min_class_count: int = 0
    images: str | None = None  # as `data.images`
    columns: dict[str, str] = field(default_factory=dict)  # those of `data.columns` that it names
    memory: int | None = None  # as `runtime.memory`, in GB
    disk: int = 100  # the GB of decoded images, models and state that it holds at most
    weights: str | None = None  # as `model.weights`
    fewest_sites: int = 0  # raises the fewest sites in a sum above the majority
    single_updates: bool = False  # whether an aggregator may see this site's own update
    # The images of a class that must stay hidden from any one site before this site trains on it.
    # None stands for the site's threshold, and 0 trains on every class.
    cover: int | None = None
    max_epsilon: float | None = None  # over all runs. If set, it takes part in private ones alone
    delta: float = 1e-5  # at which it counts its epsilon
    privacy_unit: str = "image"  # that `max_epsilon` is for
    fingerprint: str | None = None  # of the sites and keys that its operator has agreed to
    plugins: tuple[str, ...] = ()  # the classes that it accepts besides ours
    backbones: tuple[str, ...] = ()  # the networks that it accepts besides the usual ones
    trusts_server: bool = False  # a stock SuperNode runs whatever code the server sends

    @property
    def source(self) -> str:
        """Where the operator writes these settings, for a message that asks for a change."""
        return "--node-config" if self.trusts_server else SITE_FILE


def _is_text(value: object) -> bool:
    return type(value) is str and value != "" and "\0" not in value


TEXT = Rule("text in quotes", _is_text)
COUNT = Rule("a whole number above 0, without quotes", lambda n: type(n) is int and n > 0)
COUNT_OR_ZERO = Rule("a whole number from 0, without quotes", lambda n: type(n) is int and n >= 0)
SWITCH = Rule("true or false, without quotes", lambda value: type(value) is bool)
NAMES = Rule(
    'a list of names, as ["one", "another"]',
    lambda value: type(value) is list and all(map(_is_text, value)),
)


class Key(NamedTuple):
    field: str  # of `SiteSettings`
    rule: Rule


COLUMNS = {f"{each.name}-column": each.name for each in fields(ColumnsConfig)}
KEYS = {
    "site-name": Key("name", TEXT),
    "data-path": Key("data_path", TEXT),
    "images-path": Key("images", TEXT),
    "output": Key("output", TEXT),
    "weights": Key("weights", TEXT),
    **dict.fromkeys(COLUMNS, Key("columns", TEXT)),
    "threads": Key("threads", COUNT),
    "memory": Key("memory", COUNT),
    "disk": Key("disk", COUNT),
    "min-class-count": Key("min_class_count", COUNT),
    "cover": Key("cover", COUNT_OR_ZERO),
    "fewest-sites": Key("fewest_sites", COUNT),
    "single-updates": Key("single_updates", SWITCH),
    "max-epsilon": Key("max_epsilon", POSITIVE),
    "delta": Key("delta", between(1e-10, 0.1)),
    "privacy-unit": Key("privacy_unit", one_of("image", "group", "client")),
    "fingerprint": Key("fingerprint", TEXT),
    "plugins": Key("plugins", NAMES),
    "backbones": Key("backbones", NAMES),
}
# A stock SuperNode runs the server's code, so it cannot hold the server to these.
NODE_KEYS = [key for key in KEYS if key not in ("plugins", "backbones", "disk")]


def read_node_config(config: Mapping[str, Any]) -> SiteSettings:
    """Other apps' keys may be there too, so only a near miss of one of ours is refused."""
    for key in config:
        if key not in NODE_KEYS and (meant := near_miss(key, NODE_KEYS)):
            raise Refusal(f"its --node-config has {key!r}, where {meant!r} must be meant")
    if "data-path" not in config:
        raise Refusal("its SuperNode needs --node-config \"data-path='DIR'\"")
    ours = {key: config[key] for key in NODE_KEYS if key in config}
    values = field_values(ours, "--node-config", Path.cwd())
    # Several sites may share `output`, even from several machines.
    site = digest(f"{socket.gethostname()}{values['data_path']}{values.get('name', '')}", 16)
    return SiteSettings(**values, home=values["output"] / f".site-{site}", trusts_server=True)


def field_values(given: Mapping[str, Any], source: str, folder: Path) -> dict[str, Any]:
    """The arguments of `SiteSettings` for the given keys. Relative paths start at `folder`."""
    values: dict[str, Any] = {"output": folder / "outputs", "columns": {}}
    for key, value in given.items():
        name, rule = KEYS[key]
        if not rule.allows(value):
            raise Refusal(f"{key} in its {source} must be {rule.wording}")
        if key in COLUMNS:
            values["columns"][COLUMNS[key]] = value
        elif name in ("data_path", "output", "images", "weights"):
            path = folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises for ~nobody)
            values[name] = path if name in ("data_path", "output") else str(path)
        else:
            values[name] = tuple(value) if rule is NAMES else value
    return values


def near_miss(key: str, keys: Collection[str]) -> str | None:
    return next(iter(get_close_matches(key.lower(), keys, 1, 0.8)), None)


def for_the_server(error: Exception) -> str:
    """Any text but a refusal's may hold a path, so it stays in the site's log."""
    if isinstance(error, Refusal):
        return str(error)
    logging.getLogger(__name__).error("A task failed", exc_info=error)
    return f"{type(error).__name__}; the site's log has the details"


def digest(text: str, digits: int = 8) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:digits]
