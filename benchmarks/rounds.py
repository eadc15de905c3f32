"""FedQuad and its peers on the same work: the same images, clients, rounds and epochs.

python -m benchmarks.rounds --cifar10 DIR [--cases small large] [--entrants fedquad pfl-tuned]
"""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.flops import training_flops
from benchmarks.measure import cifar10, peak_flops, print_table, save, train, watch
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.hardware import cores
from fedquad_flwr.participation import select


@dataclass(frozen=True)
class Case:
    clients: int
    images: int  # a client, on average
    per_round: int
    epochs: int
    rounds: int  # timed, after one that warms up
    pixels: int = 32
    alpha: float = float("inf")


CASES = {
    "small": Case(2000, 25, 20, 5, 3, alpha=0.5),
    "middling": Case(20, 250, 4, 5, 1),
    "large": Case(2, 5000, 2, 1, 1),
    "small-64": Case(100, 25, 10, 5, 1, 64, alpha=0.5),
    "middling-64": Case(10, 250, 2, 2, 1, 64),
    "large-64": Case(2, 5000, 2, 1, 1, 64),
}
OURS = {
    "fedquad": [],
    "fedquad-fp32": ["runtime.precision=fp32"],
    "offline": ["method.sampler=offline"],
    "offline-fp32": ["method.sampler=offline", "runtime.precision=fp32"],
}
PEERS = {
    "textbook": ["textbook"],
    "flower": ["flower"],
    "pfl": ["pfl"],
    "pfl-tuned": ["pfl-tuned"],
    "pfl-tuned-1-process": ["pfl-tuned", "--cpus-per-client", str(cores())],
    "pfl-tuned-fp32": ["pfl-tuned", "--precision", "fp32"],
}
FOUR_PASSES = ("textbook", "offline", "offline-fp32")


def prepare(case: Case, source: Dataset, work: Path) -> list[str]:
    """Write the work for the peers, and return the overrides that give us the same."""
    chosen = np.random.default_rng(0).permutation(len(source.train))[: case.clients * case.images]
    overrides = (
        save(work / "images.npz", source, chosen)
        + (
            f"data.size={case.pixels} "
            f"clients={case.clients} participation={case.per_round / case.clients} "
            f"partition.alpha={case.alpha} local.epochs={case.epochs} rounds={case.rounds + 1} "
            "eval.untrained=false eval.every=0 runtime.device=cpu"
        ).split()
    )
    cfg = compose(overrides)
    split = split_clients(cfg, load_dataset(cfg.data))
    clients = [index.tolist() for index in split.clients]
    rounds = [select(cfg, split.sizes, number) for number in range(1, cfg.rounds + 1)]
    if case.images > 256:  # a short first round warms a peer up as well as a whole one
        clients += [clients[client][:256] for client in rounds[0]]
        rounds[0] = list(range(case.clients, len(clients)))
    np.save(work / "pixels.npy", split.dataset.train.pixels)
    np.save(work / "labels.npy", split.dataset.train.labels)
    job = {"classes": 10, "epochs": case.epochs, "clients": clients, "rounds": rounds}
    (work / "work.json").write_text(json.dumps(job))
    return overrides


def race(name: str, case: Case, overrides: list[str], work: Path) -> tuple[float, int, float]:
    """Seconds a round, images a round, and seconds for the whole command."""
    if name in OURS:
        shutil.rmtree(work / name, ignore_errors=True)
        seen, lines = train(work / name, *overrides, *OURS[name])
        seconds = [line["train_seconds"] for line in lines]
        images = [line["images"] * case.epochs for line in lines]
    else:
        peer, *options = PEERS[name]
        seen = watch([sys.executable, "-m", "benchmarks.peers", peer, str(work), *options])
        result = json.loads((work / f"{peer}.json").read_text())
        seconds, images = result["round_seconds"], result["images"]
    print(name, "rounds:", *(f"{each:.2f}" for each in seconds), flush=True)
    return float(np.mean(seconds[1:])), round(np.mean(images[1:])), seen.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", help="its folder; without, it is downloaded")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--entrants", nargs="+", choices=OURS | PEERS, default=list(OURS | PEERS))
    parser.add_argument("--repeats", type=int, default=1, help="in turns; each keeps its best")
    args = parser.parse_args()
    peak = max(peak_flops("bfloat16"), fp32 := peak_flops("float32"))
    print(f"{cores()} cores; peak {peak / 1e9:.0f} GFLOP/s, and {fp32 / 1e9:.0f} in fp32")
    for title in args.cases:
        case = CASES[title]
        with tempfile.TemporaryDirectory() as scratch:
            overrides = prepare(case, cifar10(args.cifar10), Path(scratch))
            turns = [
                {name: race(name, case, overrides, Path(scratch)) for name in args.entrants}
                for _ in range(args.repeats)
            ]
        results = {name: min(turn[name] for turn in turns) for name in args.entrants}
        assert len({images for _, images, _ in results.values()}) == 1, f"unequal work: {results}"
        rows = []
        for name, (seconds, images, whole) in results.items():
            flops = images * training_flops(case.pixels) * (4 if name in FOUR_PASSES else 1)
            ratio = seconds / results[args.entrants[0]][0]
            share = f"{flops / seconds / peak:.0%}"
            rows.append([name, seconds, ratio, round(images / seconds), share, round(whole)])
        header = ["", "s a round", f"x {args.entrants[0]}", "images/s", "of peak", "command, s"]
        print_table(f"{title}: {case}", header, rows)


if __name__ == "__main__":
    main()
