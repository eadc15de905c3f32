"""FedAvg on pfl-research, which averages parameters but not BatchNorm's running statistics."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDatasetBase
from pfl.hyperparam import NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import distributed
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.peers.network import Network
from benchmarks.peers.work import BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, Record, Work


class Classifier(Network):
    """The network, with the two methods that pfl asks for."""

    def __init__(self, classes: int, layout: torch.memory_format) -> None:
        super().__init__(classes)
        self.layout = layout
        self.tally = Weighted(0, 0)
        self.to(memory_format=layout)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = cross_entropy(self(images.contiguous(memory_format=self.layout)), labels.long())
        self.tally += Weighted(loss.item() * len(labels), len(labels))
        return loss

    def metrics(self, images: Tensor, labels: Tensor) -> dict:
        raise RuntimeError("evaluation is no part of a timed round")


class ShuffledDataset(Dataset):
    """pfl's own Dataset gives the same batches in every epoch."""

    def iter(self, batch_size: int) -> Iterator[list[Tensor]]:
        for batch in torch.randperm(len(self)).split(batch_size):
            yield [tensor[batch] for tensor in self.raw_data]


class PlannedCohorts(FederatedDatasetBase):
    """Each round's clients, dealt as pfl deals them: the largest to the least loaded worker."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work
        self.rounds = iter(work.rounds)

    def __next__(self) -> tuple[Dataset, int]:
        raise TypeError("clients come a cohort at a time")

    def get_cohort(self, cohort_size: int) -> Iterator[tuple[Dataset, int]]:
        sizes = [(len(self.work.clients[client]), client) for client in next(self.rounds)]
        loads = np.zeros(distributed.world_size)
        for size, client in sorted(sizes, reverse=True):
            worker = loads.argmin()
            loads[worker] += size
            if worker == distributed.global_rank:
                yield ShuffledDataset(tuple(map(torch.from_numpy, self.work.data(client)))), client


class TrainOnly(FederatedAveraging):
    """pfl's FedAvg, reporting the training loss in place of its first round's evaluation."""

    def simulate_one_user(self, model: PyTorchModel, data: Dataset, context: Any) -> tuple:
        model.pytorch_model.tally = Weighted(0, 0)
        context = replace(context, do_evaluation=False)
        update, metrics = super().simulate_one_user(model, data, context)
        return update, metrics | Metrics([("loss", model.pytorch_model.tally)])


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.record = Record()

    def on_train_begin(self, *, model: PyTorchModel) -> Metrics:
        self.started = time.perf_counter()
        return Metrics()

    def after_central_iteration(
        self, metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        now, loss = time.perf_counter(), metrics["loss"]
        self.record.add(now - self.started, float(loss.overall_value), round(loss.weight))
        self.started = now
        return False, Metrics()


def run(work: Work, threads: int, tuned: bool, precision: str) -> Record:
    torch.set_num_threads(threads)
    torch.manual_seed(0)  # every worker must start from the same model
    network = Classifier(work.classes, torch.channels_last if tuned else torch.contiguous_format)
    # Where the CPU lacks bf16, autocast is slower than fp32 and nobody would choose it.
    bf16 = tuned and precision == "auto" and torch.cpu._is_avx512_bf16_supported()
    model = PyTorchModel(
        network,
        local_optimizer_create=partial(torch.optim.Adam, weight_decay=WEIGHT_DECAY, fused=tuned),
        central_optimizer=torch.optim.SGD(network.parameters(), lr=1.0),
        amp_dtype=torch.bfloat16 if bf16 else None,
    )
    stopwatch = Stopwatch()
    TrainOnly().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=len(work.rounds),
            evaluation_frequency=len(work.rounds),
            train_cohort_size=len(work.rounds[0]),
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(PlannedCohorts(work), None, [WeightByDatapoints()]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=work.epochs,
            local_learning_rate=LEARNING_RATE,
            local_batch_size=BATCH_SIZE,
        ),
        callbacks=[stopwatch],
        send_metrics_to_platform=False,
    )
    return stopwatch.record
