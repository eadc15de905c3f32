"""A run's folder: its settings, its line for each round, and its summary."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from fedquad_flwr.config.migrate import migrated
from fedquad_flwr.config.schema import Config, from_dict
from fedquad_flwr.errors import CannotResume, FedQuadError
from fedquad_flwr.files import naming, numbered, remove_partials, write_atomically
from fedquad_flwr.runs import FORMAT

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
MODEL, CHECKPOINT, ANALYSIS = "model.safetensors", "checkpoint.safetensors", "analysis.npz"
CLIENTS = "clients"
INIT = "init.safetensors"  # a copy of the model that `model.init` names
HISTORY, INIT_HISTORY = "history.npy", "init_history.npy"  # this model's, and that one's
_OURS = (CONFIG, METRICS, SUMMARY, MODEL, CHECKPOINT, ANALYSIS, CLIENTS, "report.html")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """No two processes write to one run. The lock goes with the process that holds it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise FedQuadError(f"{self.path} holds a run that is still going") from None
        with lock:
            yield

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_finished(self) -> bool:
        return self.summary().get("status") == "finished"

    def is_free(self) -> bool:
        """A run that failed before its first round has nothing to lose, and may be replaced."""
        present = set(filter(self.has, _OURS))
        failed_at_once = present == {CONFIG, SUMMARY} and self.summary().get("status") == "failed"
        return failed_at_once or not present

    def check_free(self) -> None:
        if not self.is_free():
            raise FedQuadError(
                f"output={self.path} already holds a run: choose another folder, or go on with "
                "that one by `fedquad resume`, or by resume=FOLDER at a server"
            )

    def config(self) -> Config:
        if self.summary().get("format", FORMAT) > FORMAT:
            raise FedQuadError(f"{self.path} was written by a newer FedQuad: upgrade to open it")
        try:
            stored = yaml.load((self.path / CONFIG).read_bytes(), yaml.CSafeLoader)
            # A file that was cut short is still YAML, and defaults must not stand in for the rest.
            if fields(Config)[-1].name not in stored:
                raise KeyError
            cfg = from_dict(Config, migrated(stored))
            cfg.check()
        except FileNotFoundError:
            raise FedQuadError(f"{self.path} is not a run: it has no {CONFIG}") from None
        except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise CannotResume(f"{self.path / CONFIG} is not a whole configuration") from error
        return cfg

    def write_config(self, cfg: Config) -> None:
        values = asdict(cfg) | {"resume": None}
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / CONFIG, text)

    def summary(self) -> dict[str, Any]:
        """Empty where there is none that can be read."""
        try:
            return dict(json.loads((self.path / SUMMARY).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT} | summary, indent=2, ensure_ascii=False)
        write_atomically(self.path / SUMMARY, text + "\n")

    def checkpoint_header(self) -> dict[str, Any]:
        """Empty where there is no checkpoint."""
        return read_header(self.path / CHECKPOINT) if self.has(CHECKPOINT) else {}

    def population(self) -> dict[str, Any]:
        """The checkpoint's record of the clients and their data; empty where there is none."""
        return self.checkpoint_header().get("population") or {}

    def append_round(self, line: dict[str, Any]) -> None:
        with naming(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def read_rounds(self, rounds: int) -> Iterator[dict[str, Any]]:
        """The first lines of metrics.jsonl, all of which must be whole."""
        if not rounds:
            return
        path, number = self.path / METRICS, 1
        try:
            with path.open("rb") as file:
                for number in range(1, rounds + 1):
                    line = json.loads(text := file.readline())
                    if line["round"] != number or not text.endswith(b"\n"):
                        raise ValueError
                    yield line
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise CannotResume(f"{path} is missing or damaged at round {number}") from error

    def keep_rounds(self, rounds: int) -> None:
        """Remove what a killed run wrote after its last checkpoint."""
        remove_partials(self.path)
        with (self.path / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, islice(file, rounds))))


def model_path(run: str | os.PathLike[str]) -> Path:
    """The model file in a run's folder, or else `run` itself."""
    path = Path(run).expanduser()
    if path.is_dir() and not (path / MODEL).is_file():
        if status := RunFolder(path).summary().get("status"):
            raise FedQuadError(f"{run} has no model yet ({status}): wait, or `fedquad resume` it")
        raise FedQuadError(f"{run} holds no {MODEL}: name the folder of one finished run")
    if not path.exists():
        raise FedQuadError(f"{run} does not exist")
    return path / MODEL if path.is_dir() else path


def client_file(folder: Path, client: int | str, version: int) -> Path:
    """In a run's folder of the clients' states."""
    return folder / f"{client}-{version}.safetensors"


def read_header(path: Path) -> dict[str, Any]:
    """Our part of a safetensors file's metadata. A file that was cut short is refused."""
    try:
        with safe_open(path, "np") as file:
            return dict(json.loads((file.metadata() or {}).get("fedquad", "{}")))
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise CannotResume(f"{path} is missing or damaged ({error})") from error


def new_folder(parent: Path, name: str) -> Path:
    """Make a folder that no other run has, even one that starts in the same second."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{name}"
    parent.mkdir(parents=True, exist_ok=True)
    for path in numbered(parent, stem):
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path
