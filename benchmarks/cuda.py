"""Every check and timing on a GPU, within ten minutes, with PyTorch and NumPy alone.

python -m benchmarks.cuda

The images are synthetic, so this says nothing about accuracy on real ones.
"""

import argparse
import copy
import statistics
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.flops import training_flops
from fedquad_flwr.config.schema import Config, LocalConfig, PartitionConfig, RuntimeConfig
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.objectives import fedquad_loss, sample_quadruplets

QUADRUPLET = {"type": "FedQuad", "weight": 0.5, "m1": 1.0, "m2": 0.5, "distance": "euclidean"}


def method(
    *terms: dict[str, Any], sampler: str = "batch", mining: str = "random"
) -> dict[str, Any]:
    """Cross-entropy and these terms, as conf/method/ would give them."""
    listed = dict(enumerate([{"type": "CrossEntropy"}, *terms]))
    return {"name": "method", "sampler": sampler, "mining": mining, "terms": listed}


def synthetic(count: int, size: int = 32) -> Dataset:
    """Ten classes, each a colour of its own under noise."""
    rng = np.random.default_rng(0)
    colours = rng.integers(64, size=(10, 1, 1, 3), dtype=np.uint8)

    def images(count: int) -> Images:
        labels = rng.integers(10, size=count)
        noise = rng.integers(192, size=(count, size, size, 3), dtype=np.uint8)
        return Images(noise + colours[labels], labels)

    moments = np.array([[1] * 3, [128] * 3, [128**2 + 58**2] * 3])
    return Dataset(Path("synthetic"), tuple("0123456789"), (), images(count), images(200), moments)


def plain_round(federation: Federation, device: str) -> Callable[[], None]:
    """The same one-pass objective as a plain fp32 loop over the clients, with resident data."""
    train, cfg = federation.population.dataset.train, federation.population.cfg
    images = (torch.tensor(train.pixels, device=device).permute(0, 3, 1, 2) - 128.0) / 58
    labels = torch.tensor(train.labels, device=device)
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2) if outputs < 256 else nn.AdaptiveAvgPool2d(1)]
    encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 128))
    model = nn.Sequential(encoder, nn.Linear(128, 10)).to(device)

    def play() -> None:
        total = {name: torch.zeros_like(each.float()) for name, each in model.state_dict().items()}
        for index in federation.population.split.clients:
            local = copy.deepcopy(model)
            optimizer = torch.optim.Adam(local.parameters(), 1e-3, weight_decay=1e-5)
            for _ in range(cfg.local.epochs):
                for batch in torch.tensor(np.random.permutation(index), device=device).split(128):
                    z, y = local[0](images[batch]), labels[batch]
                    optimizer.zero_grad()
                    metric = fedquad_loss(sample_quadruplets(z, y))
                    (cross_entropy(local[1](z), y) + 0.5 * metric).backward()
                    optimizer.step()
            for name, each in local.state_dict().items():
                total[name] += each * (len(index) / len(labels))
        model.load_state_dict(total)
        total["1.bias"].cpu()  # waits for the device

    return play


def seconds(play: Callable[[], Any], rounds: int) -> list[float]:
    """Of each round. A round ends with its result on the host."""
    marks = [time.perf_counter()]
    for _ in range(rounds):
        play()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny work")
    parser.add_argument("--no-tests", action="store_true", help="the timings alone")
    options = parser.parse_args()
    device, shrink = ("cpu", 5) if options.rehearse else ("cuda", 1)
    if not options.rehearse:
        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU")
        print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    if not options.rehearse and not options.no_tests:
        tests = unittest.defaultTestLoader.discover(str(Path(__file__).parents[1] / "tests/cuda"))
        if not unittest.TextTestRunner().run(tests).wasSuccessful():
            sys.exit(1)
    for title, clients, images, target in (("small", 100, 25, 20), ("large", 10, 5000, 5)):
        cfg = Config(
            method(QUADRUPLET),
            partition=PartitionConfig("iid"),
            local=LocalConfig(epochs=5 // shrink),
            runtime=RuntimeConfig(device=device),
            clients=clients // shrink,
        )
        dataset = synthetic(200, 8) if options.rehearse else synthetic(clients * images)
        federation = Federation(cfg, dataset)
        whole = seconds(federation.play, 20 // shrink)
        ours = statistics.median(whole)
        # PyTorch's defaults, which we change.
        with torch.backends.cudnn.flags(enabled=True, deterministic=False, allow_tf32=True):
            plain = seconds(plain_round(federation, device), 2)[-1]
        print(
            f"{title} clients: {ours:.3f} s a round ({whole[0]:.2f} s the first), the plain loop "
            f"{plain:.3f} s: {plain / ours:.1f} times as fast (target {target})"
        )
    print(f"the paper's 10-client run: {sum(whole):.1f} s of rounds (target 20 s on an H100)")
    if not options.rehearse:
        print(f"at most {torch.cuda.max_memory_reserved() / 1e9:.1f} GB of the GPU's memory")
        square = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
        products = seconds(lambda: [square @ square for _ in range(20)][-1][0, 0].item(), 5)
        peak, rate = 20 * 2 * 8192**3 / min(products), 5 * clients * images / ours
        share = rate * training_flops(32) / peak
        print(f"{rate:,.0f} images/s: {share:.0%} of {peak / 1e12:.0f} TFLOP/s in bf16")


if __name__ == "__main__":
    main()
