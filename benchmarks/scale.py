"""How time and memory go with the population, the rounds and the clients' sizes.

python -m benchmarks.scale --cifar10 DIR [population] [overhead] [moon] [memory]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import cifar10, print_table, save, train, watch
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.hardware import cores

ROUNDS_ONLY = ("eval.untrained=false", "eval.every=0", "rounds=1000")
HEADLINE = ("data=cifar10", "clients=2000", "participation=0.01")


def population(source: Dataset, where: str, work: Path) -> None:
    """The images are repeated, so that a client has 25 at either size."""
    rows = []
    for clients in (2000, 20_000):
        data = save(work / f"{clients}.npz", source, np.arange(25 * clients) % len(source.train))
        settings = [f"clients={clients}", f"participation={20 / clients}", "partition=iid"]
        seen, _ = train(work / str(clients), *data, *settings, *ROUNDS_ONLY, memory=True, rounds=10)
        training = max(size for moment, size in seen.memory if moment > seen.round_ends[0])
        rows.append([clients, np.median(np.diff(seen.round_ends)), training])
    print_table("20 clients a round", ["clients", "s a round", "GB while training"], rows)


def overhead(source: Dataset, where: str, work: Path) -> None:
    """What is left of the cores' time when the clients' training is taken away."""
    cases = {
        "20 clients of 25": ([*HEADLINE], 10),
        "the same, on 2000 nodes": ([*HEADLINE, "runtime.nodes=2000"], 6),
        "2 clients of 5000, 1 epoch": (["participation=0.2", "partition=iid", "local.epochs=1"], 3),
        "20 very unequal clients": ([*HEADLINE, "partition=quantity", "partition.alpha=1"], 10),
    }
    rows: list[list[Any]] = []
    for number, (title, (settings, rounds)) in enumerate(cases.items()):
        run = work / f"overhead-{number}"
        seen, lines = train(run, "data=cifar10", where, *settings, *ROUNDS_ONLY, rounds=rounds)
        wall = seen.round_ends[rounds - 1] - seen.round_ends[0]
        training = sum(line["client_seconds"] for line in lines[1:rounds]) / cores()
        rows.append([title, wall / (rounds - 1), f"{1 - training / wall:.1%}"])
    print_table("checkpoint to checkpoint", ["", "s a round", "idle, or not training"], rows)


def moon(source: Dataset, where: str, work: Path) -> None:
    settings = ["method=moon", *ROUNDS_ONLY]
    seen, _ = train(work / "moon", *HEADLINE, where, *settings, memory=True, rounds=100)
    moments, sizes = np.array(seen.memory).T
    rows = [[n, np.interp(seen.round_ends[n - 1], moments, sizes)] for n in (5, 10, 25, 50, 75, 99)]
    print_table("MOON over 2000 clients", ["round", "GB"], rows)
    stored = [path.stat().st_size for path in (work / "moon/clients").iterdir()]
    print(f"{len(stored)} clients' states take {sum(stored) / 1e9:.1f} GB of disk")


def memory(source: Dataset, where: str, work: Path) -> None:
    """The whole headline run through each command. No SuperLink may be running before."""
    flwr = ["flwr", "run", ".", "--stream", "--run-config"]
    overrides = " ".join([*HEADLINE, where])
    commands = {
        "fedquad train": ["fedquad", "train", *overrides.split(), f"output={work}/0"],
        "flwr run": [*flwr, f'overrides="{overrides} output={work}/1"'],
        "flwr run, 2000 nodes": [
            *(*flwr, f'overrides="{overrides} output={work}/2"'),
            *("--federation-config", "num-supernodes=2000"),
        ],
    }
    rows = []
    for number, (title, command) in enumerate(commands.items()):
        seen = watch(command, memory=True)
        same = (work / f"{number}/model.safetensors").read_bytes() == (
            work / "0/model.safetensors"
        ).read_bytes()
        rows.append([title, seen.seconds, seen.peak_memory, same])
        print(seen.output.strip().splitlines()[-1])
    print_table("20 rounds and all scores", ["", "s", "GB at most", "same model"], rows)


def main() -> None:
    parts = {each.__name__: each for each in (population, overhead, moon, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", help="its folder; without, it is downloaded")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    args = parser.parse_args()
    source, where = cifar10(args.cifar10), f"data.path={args.cifar10 or 'null'}"
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](source, where, Path(work))


if __name__ == "__main__":
    main()
