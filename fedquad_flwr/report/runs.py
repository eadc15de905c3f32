"""Finding and reading run folders."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml
from safetensors import SafetensorError, safe_open

from fedquad_flwr.config.keys import dotted
from fedquad_flwr.config.migrate import migrated
from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs import FORMAT
from fedquad_flwr.runs.folder import ANALYSIS, CONFIG, METRICS, MODEL, SUMMARY
from fedquad_flwr.runs.identity import data_id_of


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
    def by_site(self) -> bool:
        return self.deployed or bool(self.site_names)

    @property
    def problem(self) -> str | None:
        """Why it has no final scores."""
        if self.summary["status"] == "failed":
            return f"failed: {self.summary.get('error')}"
        if self.summary["status"] != "finished":
            return f"unfinished: {len(self.metrics)} of {self.config['rounds']} rounds"
        return None

    @property
    def several_labels(self) -> bool:
        return "auroc" in self.summary

    def asked_for(self, protocol: str) -> bool:
        """kNN and the probe pick one class, so they can't score several labels."""
        possible = protocol == "head" or not self.several_labels
        return possible and protocol in json.loads(self.config["eval.scores"])

    @cached_property
    def data_id(self) -> str | None:
        return self.summary.get("data_id") or data_id_of(self.folder)

    @property
    def pixel_moments(self) -> str | None:
        """A digest of the training pixels' means and deviations, which the model keeps."""
        try:
            with safe_open(self.folder / MODEL, "np") as file:
                spec = json.loads(file.metadata()["fedquad"])["spec"]
            return f"{zlib.crc32(repr((spec['mean'], spec['std'])).encode()):08x}"
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            return None

    @cached_property
    def arrays(self) -> list[str]:
        """The names in analysis.npz."""
        if not (self.folder / ANALYSIS).exists():
            return []
        with self._analysis() as file:
            return list(file)

    def array(self, name: str) -> np.ndarray:
        """Read each time, since a split among many clients and classes is too large to keep."""
        with self._analysis() as file:
            return file[name]

    @contextmanager
    def _analysis(self) -> Iterator[Mapping[str, np.ndarray]]:
        try:
            with np.load(self.folder / ANALYSIS) as file:
                yield file
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError, zlib.error) as error:
            raise FedQuadError(f"{self.folder / ANALYSIS} is damaged ({error})") from error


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
        config = flatten(migrated(yaml.load((folder / CONFIG).read_bytes(), yaml.CSafeLoader)))
        log = folder / METRICS
        # What follows the last newline is a line still being written.
        lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
        needed = {"seed", "rounds", "method.name", "data.name"}
        if absent := (needed - config.keys()) | ({"status"} - summary.keys()):
            raise KeyError(*sorted(absent))
        if summary["status"] == "finished":  # later lines are of an extension that hasn't ended
            lines = lines[: summary.get("rounds")]
        config = flatten(asdict(Config())) | config  # a setting newer than the run had its default
        return Run(folder, config, summary, [json.loads(line) for line in lines])
    except (OSError, AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise FedQuadError(f"{folder} is not a readable run ({error!r})") from error


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Every run in or under `folders`, once however it is reached."""
    found: dict[Path, None] = {}
    for folder in folders:
        if not folder.is_dir():
            raise FedQuadError(f"{folder} is not a folder")
        runs = list(_runs_under(folder.resolve()))
        if not runs:
            raise FedQuadError(f"there is no run in {folder}: no folder there has a summary.json")
        found |= dict.fromkeys(runs)
    return list(found)


def _runs_under(top: Path) -> Iterator[Path]:
    waiting, seen = [top], set()
    while waiting:
        if (folder := waiting.pop()) in seen:
            continue
        seen.add(folder)
        if (folder / SUMMARY).exists():
            yield folder
            continue
        with os.scandir(folder) as entries:
            names = sorted(each.name for each in entries if each.is_dir() and each.name[0] != ".")
        waiting += [(folder / name).resolve() for name in reversed(names)]


def flatten(values: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys with hashable values: a list becomes JSON text."""
    return {
        key: json.dumps(value, sort_keys=True) if isinstance(value, list) else value
        for key, value in dotted(values).items()
        if value != {}
    }
