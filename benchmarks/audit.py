"""An audit of a private run: how large must its epsilon be, given what an attacker finds out?

python -m benchmarks.audit [--planted 600] [OVERRIDE ...]

Each planted image joins 300 digits with a chance of one half. The attacker knows all the images
and sees every noisy sum, but not who joined. Its guesses give a lower bound on epsilon, as in
Steinke, Nasr and Jagielski (2023), "Privacy auditing with one (1) training run".
"""

import argparse
import copy
import math
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from scipy.stats import beta

from benchmarks.measure import print_table
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.privacy import gaussian
from fedquad_flwr.queries.messages import Reply, Task
from fedquad_flwr.simulation.worker import SimulatedWorker

OTHERS = 300
GUESSED = 1 / 3  # of the planted images, the share that the attacker is surest of
DOUBT = 0.05  # the chance that the bound is wrong
SETTINGS = "model.backbone=benchmarks.audit.Pixels data.size=24 partition=iid runtime.threads=1"
FORMS = {
    "fixed features, by image": "model.frozen=true model.readout=plain rounds=3",
    "DP-SGD, by image": "method=fedavg rounds=3 local.batch_size=65536 model.embedding=16",
    "clipped updates, by client": (
        "method=fedavg privacy.unit=client rounds=3 local.epochs=1 model.embedding=16"
    ),
}


class Pixels(torch.nn.Flatten):
    """The worst backbone for privacy: random images stay at right angles to each other in it."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()


def audit(overrides: list[str], planted: int, noise_factor: float = 1.0) -> tuple[float, float]:
    """The run's claimed epsilon, and the lower bound. `noise_factor` is a fault, to test this."""
    cfg, rng = compose([*SETTINGS.split(), *overrides]), np.random.default_rng()
    everyone, joined = _with_planted(load_dataset(cfg.data), planted), rng.random(planted) < 0.5
    rows = np.flatnonzero(np.concatenate([np.ones(OTHERS, bool), joined]))
    by_client, train = cfg.privacy.unit == "client", everyone.train
    cfg.clients = len(rows) if by_client else 1  # so that an image is a client
    data = replace(everyone, train=Images(train.pixels[rows], train.labels[rows]))
    federation, attacker = Federation(cfg, data), _Attacker(everyone, planted, by_client)
    federation.link._handle, with_noise = (
        attacker.overhear(federation.link._handle),
        gaussian.with_noise,
    )

    def release(total: np.ndarray, noise: float) -> np.ndarray:
        attacker.see(noisy := with_noise(total, noise * noise_factor), noise)
        return noisy

    with patch.object(gaussian, "with_noise", release):
        while not federation.done:
            federation.play()
        spec = federation.final_model().network.spec
    scores = attacker.scores()
    surest = np.argsort(-abs(scores))[: round(GUESSED * planted)]
    right = int(((scores > 0) == joined)[surest].sum())
    return spec.epsilon, lower_bound(right, len(surest), DOUBT - 2 * planted * spec.delta)


def lower_bound(right: int, guesses: int, doubt: float) -> float:
    """Under epsilon, no guess is right with a chance above 1 / (1 + exp(-epsilon))."""
    chance = beta.ppf(doubt, right, guesses - right + 1) if right else 0.0
    return math.log(chance / (1 - chance)) if chance > 0.5 else 0.0


class _Attacker:
    """It works out each image's part of each sum, and regresses the noisy sums on those."""

    def __init__(self, everyone: Dataset, planted: int, by_client: bool) -> None:
        self.worker, self.by_client = SimulatedWorker(1, lambda _: everyone), by_client
        self.products, self.evidence = torch.zeros(planted, planted), torch.zeros(planted)

    def overhear(self, handle: Callable[[Task], Reply]) -> Callable[[Task], Reply]:
        def overheard(task: Task) -> Reply:
            self.task = copy.deepcopy(task)
            return handle(task)

        return overheard

    def see(self, noisy: np.ndarray, noise: float) -> None:
        planted, others = range(OTHERS, OTHERS + len(self.evidence)), np.arange(OTHERS)
        known = self._sum([[row] for row in others] if self.by_client else [others])
        parts = torch.stack([self._sum([[row]]).float() for row in planted]) / (
            noise * gaussian.GRID
        )
        rest = (torch.from_numpy(noisy) - known).float() / (noise * gaussian.GRID)
        self.products += parts @ parts.T
        self.evidence += parts @ (rest - parts.sum(0) / 2)

    def scores(self) -> np.ndarray:
        """Above 0 for an image that has probably joined. A coin has a variance of a quarter."""
        prior = 4 * torch.eye(len(self.evidence))
        return torch.linalg.solve(self.products + prior, self.evidence).numpy()

    def _sum(self, clients: list) -> torch.Tensor:
        sent = {name: t for name, t in self.task.tensors.items() if not name.startswith("index/")}
        sent |= {f"index/{client}": torch.tensor(rows) for client, rows in enumerate(clients)}
        reply = self.worker.handle(replace(self.task, clients=[*range(len(clients))], tensors=sent))
        return reply.tensors[self.task.details["statistic"]]


def _with_planted(digits: Dataset, planted: int) -> Dataset:
    """Random black and white pixels, with a random label."""
    rng, train = np.random.default_rng(0), digits.train
    dots = (255 * (rng.random((planted, *train.pixels.shape[1:])) < 0.5)).astype(np.uint8)
    labels = np.concatenate([train.labels[:OTHERS], rng.integers(10, size=planted)])
    return replace(digits, train=Images(np.concatenate([train.pixels[:OTHERS], dots]), labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planted", type=int, default=600)
    parser.add_argument("overrides", nargs="*")
    args, rows = parser.parse_args(), []
    for name, settings in FORMS.items():
        overrides = [*settings.split(), "privacy.epsilon=1", *args.overrides]
        claimed, found = audit(overrides, args.planted)
        rows.append([name, claimed, found, audit(overrides, args.planted, noise_factor=0.1)[1]])
    print_table("epsilon", ["", "claimed", "at least", "with a tenth of the noise"], rows)


if __name__ == "__main__":
    main()
