"""A deployed round of FedQuad, beside one of a stock Flower app that only echoes a model.

    python benchmarks/deployed.py                    # FedQuad in every case, the echo in the first
    python benchmarks/deployed.py echo --cases 100-mb

FedQuad runs under `fedquad server` and `fedquad site`, with training and masks. The echo runs on
the set-up of docs/stock-supernodes.md. Both go through TLS and nginx, with all on this machine.
The 100 MB case needs 12 GB of memory.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/deployment"))

from real_sites import Federation, Program, Services, wait_for


class Case(NamedTuple):
    sites: int
    images: int  # at each site, of 32 x 32 x 3
    values: int  # of the model
    rounds: int  # that are timed
    overrides: str = ""


CASES = {
    "3-sites": Case(3, 500, 406_349, 20),  # the default network, with ten classes
    "10-sites": Case(10, 500, 406_349, 5),
    "100-mb": Case(3, 100, 25_000_000, 3, "model.backbone=wide.Wide"),
}
MOST_ECHOES = 6  # rounds, since each takes long

WIDE = """
from torch import nn

class Wide(nn.Sequential):
    def __init__(self, channels, size):
        super().__init__(nn.Flatten(), nn.Linear(channels * size * size, 7810), nn.ReLU())
"""

ECHO_PROJECT = """
[project]
name = "echo"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = { serverapp = "echo:server", clientapp = "echo:client" }
config = { overrides = "" }
"""

# It looks for replies every 0.2 s. Flower's own strategies look only every 3 s.
ECHO_APP = """
import json, time
from pathlib import Path
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    return Message(message.content, reply_to=message)

@server.main()
def main(grid, context):
    Path("runs/first").mkdir(parents=True)
    while True:
        content = RecordDict(dict(model=ArrayRecord([torch.rand(VALUES).numpy()])))
        nodes = list(grid.get_node_ids())
        pending = set(grid.push_messages([Message(content, node, "train") for node in nodes]))
        while pending:
            time.sleep(0.2)
            for reply in grid.pull_messages(pending):
                assert reply.has_content()
                pending.remove(reply.metadata.reply_to_message_id)
        with open("runs/first/metrics.jsonl", "a") as file:
            print(json.dumps(dict(clients=nodes, missing={})), file=file)
"""


def write_site(folder: Path, seed: int, count: int) -> Path:
    rng, path = np.random.default_rng(seed), folder / f"{seed}.npz"
    train, test = rng.integers(256, size=(2, count, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(count) % 10
    np.savez(path, train_images=train, train_labels=labels, test_images=test, test_labels=labels)
    return path


@contextmanager
def echo(case: Case, home: Path) -> Iterator[Program]:
    (app := home / "echo").mkdir()
    (app / "pyproject.toml").write_text(ECHO_PROJECT)
    (app / "echo.py").write_text(ECHO_APP.replace("VALUES", str(case.values)))
    with Federation(home, app=app) as federation:
        federation.open()
        for number in range(case.sites):
            federation.add_site(f"site{number}", home)
            federation.connect(f"site{number}")
        for node in federation.nodes.values():
            node.says("SuperNode ID")
        yield federation.run("")


@contextmanager
def fedquad(case: Case, home: Path) -> Iterator[Program]:
    (home / "wide.py").write_text(WIDE)
    path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    with Services(home) as services:
        services.server.env["PYTHONPATH"] = path
        services.start_server()
        sites = [f"site{number}" for number in range(case.sites)]
        for number, name in enumerate(sites):
            site = services.add_site(name, write_site(home, number, case.images))
            with (site.folder / "site/site.toml").open("a") as file:
                print('backbones = ["wide.Wide"]', file=file)
            services.connect(name, PYTHONPATH=path)
        settings = f"clients={case.sites} rounds=1000 local.epochs=1 eval.every=0 {case.overrides}"
        yield services.train(f"{settings} output=runs/first")


def used_so_far() -> list[float]:
    """The CPU seconds of all that we have started, and the bytes that nginx has read."""
    cpu = wire = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])  # with those of its children that have ended
            wire += process.io_counters().read_chars if process.name() == "nginx" else 0
    return [cpu, wire]


def peak_megabytes() -> dict[str, int]:
    """Of the largest process of each kind."""
    kinds = {"flower.supernode": "site", "flwr-serverapp": "serverapp", ".superlink": "superlink"}
    peaks = dict.fromkeys(kinds.values(), 0)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for kind in (kinds[word] for word in kinds if word in " ".join(process.cmdline())):
                status = Path(f"/proc/{process.pid}/status").read_text()
                [size] = re.findall(r"VmHWM:\s*(\d+)", status)
                peaks[kind] = max(peaks[kind], int(size) * 1024 // 10**6)
    return peaks


def measure(app: str, case: Case, rounds: int, home: Path) -> dict[str, Any]:
    """Means of a round, from the end of the first round to the end of the last."""
    metrics = home / "server/runs/first/metrics.jsonl"
    with {"echo": echo, "fedquad": fedquad}[app](case, home) as run:

        def has_done(count: int) -> bool:
            assert run.process.poll() is None, run.said
            return metrics.exists() and metrics.read_text().count("\n") >= count

        def after(count: int) -> np.ndarray:
            for each in range(1, count + 1):
                wait_for(partial(has_done, each), f"round {each}")
            return np.array([metrics.stat().st_mtime, *used_so_far()])

        first = after(1)
        seconds, cpu, wire = (after(1 + rounds) - first) / rounds
        peaks = peak_megabytes()
    lines = list(map(json.loads, metrics.read_text().splitlines()[1 : rounds + 1]))
    assert all(len(line["clients"]) == case.sites and not line["missing"] for line in lines)
    found = {"seconds": seconds, "cpu_seconds": cpu, "mb_through_nginx": wire / 1e6}
    if app == "fedquad":
        down, up = (lines[-1]["bytes"][way] / case.sites for way in ("down", "up"))
        assert down >= 4 * case.values and up >= 8 * case.values  # a masked value has 64 bits
        found["training_seconds"] = np.mean([x["client_seconds"] for x in lines]) / case.sites
        found |= {"mb_to_a_site": down / 1e6, "mb_from_a_site": up / 1e6}
        found |= {f"{kind}_peak_mb": size for kind, size in peaks.items()}
    return {name: round(float(value), 2) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("app", nargs="?", choices=("echo", "fedquad"), help="only this one")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, help="to time, after the first")
    parser.add_argument("--images", type=int, help="at each site; with few, messages dominate")
    args, failed = parser.parse_args(), []
    for name in args.cases:
        case, seconds = CASES[name]._replace(images=args.images or CASES[name].images), []
        by_default = ["echo", "fedquad"] if name == args.cases[0] else ["fedquad"]
        for app in [args.app] if args.app else by_default:
            rounds = min(case.rounds, MOST_ECHOES) if app == "echo" else case.rounds
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    found = measure(app, case, args.rounds or rounds, Path(scratch))
            except AssertionError:  # a stock SuperNode can hang on a busy machine
                traceback.print_exc()
                failed.append(f"{app} with {name}")
                continue
            print(json.dumps({"case": name, "app": app} | found), flush=True)
            seconds.append(found["seconds"])
        if len(seconds) == 2:
            print(f"{name}: FedQuad is {np.divide(*seconds):.1f} times as fast", flush=True)
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
