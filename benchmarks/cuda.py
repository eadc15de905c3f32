"""Every check and timing on a GPU, within ten minutes.

python -m benchmarks.cuda [tests] [rounds] [commands]

`tests` and `rounds` need PyTorch, torchvision and NumPy alone. The images are synthetic, so this
says nothing about accuracy on real ones.
"""

import argparse
import statistics
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.flops import training_flops
from benchmarks.plain_loop import plain_round
from fedquad_flwr.config.schema import (
    Config,
    LocalConfig,
    ModelConfig,
    PartitionConfig,
    RuntimeConfig,
)
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.federation.in_process import Federation


class Case(NamedTuple):
    clients: int
    images: int  # a client
    epochs: int
    backbone: str = "cnn"


CASES = {
    "small": Case(100, 25, 5),
    "large": Case(10, 5000, 5),
    "ResNet-18, small": Case(20, 25, 5, "resnet18"),
    "ResNet-18, large": Case(10, 2500, 1, "resnet18"),
}
COMMANDS = {
    "the paper's 10-client run": ["clients=10", "partition.alpha=0.3"],
    "2000 clients at 1%": ["clients=2000", "participation=0.01"],
}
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


def seconds(play: Callable[[], Any], rounds: int) -> list[float]:
    """Of each round. A round ends with its result on the host."""
    marks = [time.perf_counter()]
    for _ in range(rounds):
        play()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def build(case: Case, device: str, size: int = 32) -> Federation:
    cfg = Config(
        method(QUADRUPLET),
        partition=PartitionConfig("iid"),
        model=ModelConfig(case.backbone),
        local=LocalConfig(epochs=case.epochs),
        runtime=RuntimeConfig(device=device),
        clients=case.clients,
    )
    return Federation(cfg, synthetic(case.clients * case.images, size))


def race(title: str, federation: Federation, rounds: int) -> float:
    """Our median round, which is printed beside the plain loop's second."""
    whole = seconds(federation.play, rounds)
    ours = statistics.median(whole)
    plain = seconds(plain_round(federation, federation.population.cfg.runtime.device), 2)[-1]
    print(
        f"{title}: {ours:.3f} s a round ({whole[0]:.2f} s the first), the plain loop "
        f"{plain:.3f} s: {plain / ours:.1f} times as fast",
        flush=True,
    )
    return ours


def time_rounds() -> None:
    found = {title: race(title, build(case, "cuda"), 9) for title, case in CASES.items()}
    print(f"at most {torch.cuda.max_memory_reserved() / 1e9:.1f} GB of the GPU's memory")
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    products = seconds(lambda: [square @ square for _ in range(20)][-1][0, 0].item(), 5)
    peak, rate = 20 * 2 * 8192**3 / min(products), np.prod(CASES["large"][:3]) / found["large"]
    share = rate * training_flops(32) / peak
    print(f"large: {rate:,.0f} images/s, {share:.0%} of {peak / 1e12:.0f} TFLOP/s in bf16")


def time_commands() -> None:
    """`fedquad train` on Flower and Ray, on images of CIFAR-10's number and size."""
    from benchmarks.measure import train

    images = synthetic(60_000).train
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(
            path := f"{scratch}/images.npz",
            train_images=images.pixels[:50_000], train_labels=images.labels[:50_000],
            test_images=images.pixels[50_000:], test_labels=images.labels[50_000:],
        )  # fmt: skip
        data = ["data=cifar10", f"data.path={path}", f"data.cache={scratch}/cache"]
        # Each run has a seed of its own, so that each also scores its untrained network.
        for seed, title in enumerate([*COMMANDS, *COMMANDS]):
            seen, lines = train(Path(scratch, str(seed)), *data, *COMMANDS[title], f"seed={seed}")
            rounds = sum(line["train_seconds"] for line in lines)
            print(
                f"{title}{'' if seed else ', with decoding'}: {seen.seconds:.1f} s, of which "
                f"{rounds:.1f} s rounds, the first {lines[0]['train_seconds']:.1f} s",
                flush=True,
            )


def run_tests() -> None:
    tests = unittest.defaultTestLoader.discover(str(Path(__file__).parents[1] / "tests/cuda"))
    if not unittest.TextTestRunner().run(tests).wasSuccessful():
        sys.exit(1)


def main() -> None:
    parts = {"tests": run_tests, "rounds": time_rounds, "commands": time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all three")
    parser.add_argument("--rehearse", action="store_true", help="tiny rounds, on the CPU")
    options = parser.parse_args()
    if options.rehearse:
        for title, case in CASES.items():
            race(title, build(Case(2, 10, 1, case.backbone), "cpu", 8), 1)
        return
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
