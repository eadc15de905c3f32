"""FedAvg and textbook FedQuad on stock Flower, with a node for every client."""

import time
from collections.abc import Iterable
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peers.network import Network
from benchmarks.peers.quadruplets import QuadrupletDataset, fedquad_loss
from benchmarks.peers.work import BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, Record, Work, load_work


def fedavg_loss(network: Network, images: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(network(images), labels)


METHODS: dict[str, tuple] = {
    "flower": (TensorDataset, fedavg_loss),
    "textbook": (QuadrupletDataset, fedquad_loss),
}


def train(message: Message, context: Context) -> Message:
    config: dict = dict(message.content.config_records["config"])
    torch.set_num_threads(config["threads"])
    work = load_work(Path(config["folder"]))
    make_dataset, loss_of = METHODS[config["peer"]]
    dataset = make_dataset(*map(torch.from_numpy, work.data(config["client"])))
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)

    network = Network(work.classes)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    total, seen = 0.0, 0
    for _ in range(work.epochs):
        for batch in loader:
            optimiser.zero_grad()
            loss = loss_of(network, *batch)
            loss.backward()
            optimiser.step()
            total += loss.item() * len(batch[0])
            seen += len(batch[0])

    metrics = MetricRecord({"num-examples": len(dataset), "loss": total / seen, "images": seen})
    reply = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


class PlannedFedAvg(FedAvg):
    """Flower's FedAvg, timed, with each sampled node told which client's images it holds.

    A server can't tell which node has which partition, short of asking them all.
    """

    def __init__(self, work: Work) -> None:
        super().__init__(fraction_train=1e-9, fraction_evaluate=0.0, min_available_nodes=1)
        self.work = work
        self.record = Record()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.started = time.perf_counter()
        cohort = self.work.rounds[server_round - 1]
        self.min_train_nodes = len(cohort)
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message, client in zip(messages, cohort, strict=True):
            own = ConfigRecord({**config, "client": client})
            message.content = RecordDict({"arrays": arrays, "config": own})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        arrays, metrics = super().aggregate_train(server_round, replies)
        seconds = time.perf_counter() - self.started
        counts: list = [r.content["metrics"]["images"] for r in replies if not r.has_error()]
        # FedAvg carries on without failed clients, which would look like a fast round.
        if metrics is None or len(counts) < self.min_train_nodes:
            raise RuntimeError(f"{len(counts)} of {self.min_train_nodes} clients trained")
        self.record.add(seconds, metrics["loss"], sum(counts))  # type: ignore[arg-type]
        return arrays, metrics


def run(peer: str, work: Work, workers: int, threads: int) -> Record:
    strategy = PlannedFedAvg(work)
    server, client = ServerApp(), ClientApp()
    client.train()(train)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        while len(list(grid.get_node_ids())) < len(work.clients):
            time.sleep(0.1)
        config = ConfigRecord({"peer": peer, "folder": str(work.folder), "threads": threads})
        arrays = ArrayRecord(Network(work.classes).state_dict())
        strategy.start(grid, arrays, len(work.rounds), train_config=config)

    backend: dict = {
        "init_args": {"address": "local", "num_cpus": workers * threads},
        "client_resources": {"num_cpus": threads, "num_gpus": 0.0},
    }
    run_simulation(server, client, len(work.clients), backend_config=backend)
    return strategy.record
