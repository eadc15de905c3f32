"""Finding and reading run folders."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml

from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs import FORMAT
from fedquad_flwr.runs.folder import ANALYSIS, CONFIG, METRICS, SUMMARY


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    config: dict[str, Any]  # by dotted key
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def classes(self) -> list[str]:
        return self.summary.get("classes") or []

    @property
    def deployed(self) -> bool:
        return self.summary.get("mode") == "deployment"

    @property
    def site_names(self) -> list[str]:
        """Empty for virtual clients, which are listed under `sites` for local-only scores alone."""
        return [
            name for name, row in (self.summary.get("sites") or {}).items() if "accuracy" in row
        ]

    @property
    def problem(self) -> str | None:
        """Why it has no final scores."""
        if self.summary["status"] == "failed":
            return f"failed: {self.summary.get('error')}"
        if self.summary["status"] != "finished":
            return f"unfinished: {len(self.metrics)} of {self.config['rounds']} rounds"
        return None

    @cached_property
    def analysis(self) -> dict[str, np.ndarray]:
        path = self.folder / ANALYSIS
        if not path.exists():
            return {}
        try:
            with np.load(path) as file:
                return dict(file)
        except (BadZipFile, EOFError, TypeError, ValueError) as error:
            raise FedQuadError(f"{path} is damaged ({error})") from error


def lookup(values: Any, *path: str | int) -> Any:
    """`values[a][b]...`, or None where the way ends early."""
    for key in path:
        if values is None:
            return None
        values = values[key] if isinstance(values, list) else values.get(key)  # type: ignore[index]
    return values


def read_run(folder: Path) -> Run:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format"] > FORMAT:
            raise FedQuadError(f"{folder} was written by a newer FedQuad: upgrade to open it")
        config = _flatten(yaml.load((folder / CONFIG).read_bytes(), yaml.CSafeLoader))
        log = folder / METRICS
        # What follows the last newline is a line still being written.
        lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
        needed = {"seed", "rounds", "method.name", "data.name"}
        if absent := (needed - config.keys()) | ({"status"} - summary.keys()):
            raise KeyError(*sorted(absent))
        config = _flatten(asdict(Config())) | config  # a setting newer than the run had its default
        return Run(folder, config, summary, [json.loads(line) for line in lines])
    except (OSError, AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise FedQuadError(f"{folder} is not a readable run ({error!r})") from error


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Every run in or under `folders`, once however it is reached."""
    found: dict[Path, None] = {}
    for folder in folders:
        if not folder.is_dir():
            raise FedQuadError(f"{folder} is not a folder")
        runs = list(_runs_under(folder.resolve(), set()))
        if not runs:
            raise FedQuadError(f"there is no run in {folder}: no folder there has a summary.json")
        found |= dict.fromkeys(runs)
    return list(found)


def _runs_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder in seen:
        return
    seen.add(folder)
    if (folder / SUMMARY).exists():
        yield folder
        return
    with os.scandir(folder) as entries:
        names = sorted(each.name for each in entries if each.is_dir() and each.name[0] != ".")
    for name in names:
        yield from _runs_under((folder / name).resolve(), seen)


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys with hashable values."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            listed = isinstance(value, list)
            flat[f"{prefix}{key}"] = json.dumps(value, sort_keys=True) if listed else value
    return flat
