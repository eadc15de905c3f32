"""What a site's own operator decides, in the SuperNode's --node-config."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fedquad_flwr.config.schema import ColumnsConfig
from fedquad_flwr.errors import FedQuadError

COLUMNS = {f"{each.name}-column": each.name for each in fields(ColumnsConfig)}
KEYS: dict[str, type] = {"threads": int, "memory": int, "min-class-count": int}
KEYS |= dict.fromkeys(["data-path", "images-path", "output", "site-name", *COLUMNS], str)


class Refusal(FedQuadError):
    """An error worded for the server: it names no file."""


@dataclass(frozen=True)
class SiteSettings:
    data_path: Path
    output: Path
    name: str | None = None
    threads: int | None = None
    min_class_count: int = 0
    images: str | None = None  # as `data.images`
    columns: dict[str, str] = field(default_factory=dict)  # those of `data.columns` that it names
    memory: int | None = None  # as `runtime.memory`, in GB


def read_node_config(config: Mapping[str, Any]) -> SiteSettings:
    """Other apps' keys may be there too, so only a near miss of one of ours is refused."""
    for key, value in config.items():
        if key not in KEYS:
            if meant := get_close_matches(key.lower(), KEYS, 1, 0.8):
                raise Refusal(f"its --node-config has {key!r}, where {meant[0]!r} must be meant")
        elif type(value) is not KEYS[key] or not value or (type(value) is int and value < 0):
            kind = "text in quotes" if KEYS[key] is str else "a whole number above 0"
            raise Refusal(f"{key} in its --node-config must be {kind}")
    if "data-path" not in config:
        raise Refusal("its SuperNode needs --node-config \"data-path='DIR'\"")
    images = config.get("images-path")
    return SiteSettings(
        Path(config["data-path"]).expanduser().absolute(),
        Path(config.get("output", "outputs")).expanduser().absolute(),
        config.get("site-name"),
        config.get("threads"),
        config.get("min-class-count", 0),
        str(Path(images).expanduser().absolute()) if images else None,
        {column: config[key] for key, column in COLUMNS.items() if key in config},
        config.get("memory"),
    )


def for_the_server(error: Exception) -> str:
    """Any text but a refusal's may hold a path, so it stays in the site's log."""
    if isinstance(error, Refusal):
        return str(error)
    logging.getLogger(__name__).error("A task failed", exc_info=error)
    return f"{type(error).__name__}; the site's log has the details"
