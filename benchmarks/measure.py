"""What the benchmarks share: running a command while watching it, and the machine's peak."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import psutil
from rich.console import Console
from rich.table import Table, box

from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.hardware import cores

FEDQUAD = [str(Path(sys.executable).with_name("fedquad"))]


@dataclass
class Watched:
    seconds: float = 0.0
    round_ends: list[float] = field(default_factory=list)  # when each progress line came
    memory: list[tuple[float, float]] = field(default_factory=list)  # (time, GB of all processes)
    output: str = ""

    @property
    def peak_memory(self) -> float:
        return max(gigabytes for _, gigabytes in self.memory)


def watch(command: list[str], memory: bool = False, exit_code: int = 0, rounds: int = 0) -> Watched:
    """Memory is the proportional set size of the command and all that it starts.

    With `rounds`, the command is interrupted after that many.
    """
    seen, started = Watched(), time.perf_counter()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored, it would be inherited
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def sample() -> None:
        while not seen.seconds:
            with suppress(psutil.Error):
                # Flower's SuperLink is a daemon, which may have left the family.
                heads = [process, *filter(_is_superlink, psutil.process_iter(["name"]))]
                family = {each for head in heads for each in [head, *head.children(recursive=True)]}
                total = sum(each.memory_full_info().pss for each in family)
                seen.memory.append((time.perf_counter() - started, total / 1e9))
            time.sleep(1)

    if memory:
        Thread(target=sample, daemon=True).start()
    for line in process.stdout:
        seen.output += line
        if " left" in line and "round " in line:
            seen.round_ends.append(time.perf_counter() - started)
            if len(seen.round_ends) == rounds:
                process.send_signal(signal.SIGINT)
    code, seen.seconds = process.wait(), time.perf_counter() - started
    if code != (130 if rounds else exit_code):
        raise SystemExit(f"{' '.join(command)} ended with {code}:\n{seen.output[-3000:]}")
    return seen


def _is_superlink(process: psutil.Process) -> bool:
    return process.info["name"].startswith("flower-superlin")


def train(output: Path, *overrides: str, **options: Any) -> tuple[Watched, list[Any]]:
    """`fedquad train`, and its lines of metrics."""
    seen = watch([*FEDQUAD, "train", *overrides, f"output='{output}'"], **options)
    return seen, [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def cifar10(path: str | None) -> Dataset:
    return load_dataset(compose(["data=cifar10", f"data.path={path or 'null'}"]).data)


def save(path: Path, source: Dataset, rows: np.ndarray) -> list[str]:
    """Write these training images as an .npz, and return the overrides that read it."""
    train, test = source.train, source.test
    np.savez(
        path,
        train_images=train.pixels[rows],
        train_labels=train.labels[rows],
        test_images=test.pixels[::50],
        test_labels=test.labels[::50],
    )
    return ["data=custom", f"data.path={path}", f"data.cache={path.parent}/cache"]


def peak_flops(dtype_name: str) -> float:
    """The best rate of large matrix products, one on each core at once."""
    import torch

    from fedquad_flwr.evaluation.products import linear
    from fedquad_flwr.evaluation.threads import use_threads

    square = torch.randn(2048, 2048).to(getattr(torch, dtype_name))
    # By PyTorch's default library and by oneDNN, which in fp32 may be twice as fast.
    products = (lambda: square @ square, lambda: linear(square, square))

    def best(_: int) -> float:
        use_threads(1)
        times = []
        for product in products * 6:
            started = time.perf_counter()
            product()
            times.append(time.perf_counter() - started)
        return 2 * 2048**3 / min(times)

    with ThreadPoolExecutor(cores()) as threads:
        return sum(threads.map(best, range(cores())))


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    table = Table(*header, title=title, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=160).print(table)
