"""Rounds in this process, with PyTorch and NumPy alone: for benchmarks, tests and debuggers."""

from typing import Any

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.partition import split_clients
from fedquad_flwr.federation.coordinator import Coordinator, ServerState
from fedquad_flwr.federation.messages import DirectLink
from fedquad_flwr.federation.virtual import VirtualClients
from fedquad_flwr.federation.worker import Worker
from fedquad_flwr.hardware import cores
from fedquad_flwr.tensors import Tensors


class Federation:
    """It gives the same model as Flower and Ray do, and writes no files."""

    def __init__(self, cfg: Config, dataset: Dataset) -> None:
        self.link = DirectLink(Worker(cores(), lambda _: dataset).handle, cfg.runtime.nodes)
        self.population = VirtualClients(cfg, split_clients(cfg, dataset), self.link)
        self.population.greet()
        self.state = ServerState(self.population.replica.weights())
        self.client_states: dict[int, Tensors] = {}

    def play(self) -> dict[str, Any]:
        """One round. Returns its line of metrics."""
        return self.link.play(Coordinator(self.population, self.state, self.client_states))
