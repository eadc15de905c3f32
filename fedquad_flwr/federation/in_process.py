"""Rounds in this process, with PyTorch and NumPy alone: for benchmarks, tests and debuggers."""

from typing import Any

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.federation.coordinator import ServerState
from fedquad_flwr.federation.messages import DirectLink
from fedquad_flwr.federation.server import Server
from fedquad_flwr.federation.virtual import VirtualClients
from fedquad_flwr.federation.worker import Worker
from fedquad_flwr.hardware import cores


class Federation(Server):
    """`play` until `done`, and `final_model` is what `fedquad train` stores. It writes no files."""

    def __init__(self, cfg: Config, dataset: Dataset) -> None:
        link = DirectLink(Worker(cores(), lambda _: dataset).handle, cfg.runtime.nodes)
        population = VirtualClients(cfg, split_clients(cfg, dataset), link)
        population.greet()
        super().__init__(population, link, ServerState(population.replica.weights()))

    def play(self) -> dict[str, Any]:
        """One round, with its validation if that is due. Returns its line of metrics."""
        line = super().play()
        if self.population.cfg.eval.validation and self.evaluation_due:
            line["validation"] = self.validate()
        return line
