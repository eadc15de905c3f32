"""Rounds in this process, with PyTorch and NumPy alone: for benchmarks, tests and debuggers."""

from typing import Any

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.federation.server import Server
from fedquad_flwr.hardware import cores
from fedquad_flwr.methods.build import check_terms
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.simulation.setup import set_up_simulation
from fedquad_flwr.simulation.worker import SimulatedWorker


class Federation(Server):
    """`play` until `done`, and `final_model` is what `fedquad train` stores. It writes no files."""

    def __init__(self, cfg: Config, dataset: Dataset) -> None:
        cfg.check()
        check_terms(cfg.method)
        split = split_clients(cfg, dataset)
        worker = SimulatedWorker(cores(), lambda _: split.dataset)
        self.link = DirectLink(worker.handle, cfg.runtime.nodes)
        super().__init__(*set_up_simulation(cfg, split, self.link))
        self.population.greet()

    def play(self) -> dict[str, Any]:
        """One round, with its validation if that is due. Returns its line of metrics."""
        line = super().play()
        if self.scorer.validates and self.evaluation_due:
            line["validation"] = self.validate()
        return line
