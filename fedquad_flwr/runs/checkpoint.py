"""All that it takes to go on after a round, replaced in one step."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from fedquad_flwr.errors import CannotResume
from fedquad_flwr.federation.round import ServerState
from fedquad_flwr.files import write_atomically
from fedquad_flwr.runs import FORMAT
from fedquad_flwr.runs.folder import CHECKPOINT, CLIENTS, client_file
from fedquad_flwr.tensors import Tensors, nest, under


class ClientFiles:
    """A file for each client with state. A new one never replaces what the checkpoint lists."""

    def __init__(self, folder: Path, versions: dict[int, int]) -> None:
        self.folder, self.versions = folder, versions
        self._outdated = set(folder.glob("*")) - {self._path(client) for client in versions}

    def __len__(self) -> int:
        return len(self.versions)

    def get(self, client: int) -> Tensors | None:
        if client not in self.versions:
            return None
        try:
            return load(self._path(client).read_bytes())
        except (FileNotFoundError, SafetensorError) as error:
            raise CannotResume(f"{self._path(client)} is missing or damaged") from error

    def __setitem__(self, client: int, state: Tensors) -> None:
        self.folder.mkdir(exist_ok=True)
        if client in self.versions:
            self._outdated.add(self._path(client))
        self.versions[client] = self.versions.get(client, 0) + 1
        self._outdated.discard(self._path(client))
        write_atomically(self._path(client), save(state))

    def tidy(self) -> None:
        """Once a checkpoint lists the new files."""
        while self._outdated:
            self._outdated.pop().unlink(missing_ok=True)

    def _path(self, client: int) -> Path:
        return client_file(self.folder, client, self.versions[client])


@dataclass
class Checkpoint:
    state: ServerState
    clients: ClientFiles
    population: dict[str, Any] | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # the driver's plain values
    kept: Tensors = field(default_factory=dict)  # and its tensors

    def save(self, folder: Path) -> None:
        state = self.state
        parts = {"weights": state.weights, "shared": state.shared, "optimizer": state.optimizer}
        tensors = nest("kept", {name: tensor.clone() for name, tensor in self.kept.items()})
        for name, part in parts.items():
            tensors |= nest(name, part)
        header = {
            "format": FORMAT,
            "round": state.round,
            "clients": self.clients.versions,
            "population": self.population,
            "notes": self.notes,
        }
        write_atomically(folder / CHECKPOINT, save(tensors, {"fedquad": json.dumps(header)}))
        self.clients.tidy()

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        """Where there is none, one at round 0 with no weights."""
        path = folder / CHECKPOINT
        if not path.exists():
            return cls(ServerState({}), ClientFiles(folder / CLIENTS, {}))
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["fedquad"])
            tensors = load(path.read_bytes())
            versions = {int(client): int(each) for client, each in header["clients"].items()}
            weights, shared, optimizer, kept = (
                under(name, tensors) for name in ("weights", "shared", "optimizer", "kept")
            )
            state = ServerState(weights, header["round"], shared, optimizer)
            clients = ClientFiles(folder / CLIENTS, versions)
            return cls(state, clients, header["population"], header["notes"], kept)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise CannotResume(f"{path} is not a whole checkpoint ({error})") from error
