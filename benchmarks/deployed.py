"""Seconds per deployed round: FedQuad, or a Flower app that only imports torch and echoes a model.

    python benchmarks/deployed.py echo
    python benchmarks/deployed.py fedquad

Both run on the set-up of docs/deployment.md, with three sites on this machine.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/deployment"))

from real_sites import Federation, wait_for

SITES = ("east", "north", "west")
IMAGES = 500  # at each site, of 32 x 32 x 3
MODEL_VALUES = 406_349  # the default network's, with ten classes

ECHO_PROJECT = """
[project]
name = "echo"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = { serverapp = "echo:server", clientapp = "echo:client" }
config = { overrides = "" }
"""

# It polls as often as FedQuad does. Flower's own strategies look only every 3 s.
ECHO_APP = f"""
import time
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
        content = RecordDict(dict(model=ArrayRecord([torch.rand({MODEL_VALUES}).numpy()])))
        messages = [Message(content, node, "train") for node in grid.get_node_ids()]
        pending = set(grid.push_messages(messages))
        while pending:
            time.sleep(0.2)
            for reply in grid.pull_messages(pending):
                assert reply.has_content()
                pending.remove(reply.metadata.reply_to_message_id)
        with open("runs/first/metrics.jsonl", "a") as file:
            print('{{"client_seconds": 0, "clients": [0, 1, 2]}}', file=file)
"""


def write_site(folder: Path, seed: int) -> Path:
    rng, path = np.random.default_rng(seed), folder / f"{seed}.npz"
    images = rng.integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(IMAGES) % 10
    np.savez(path, train_images=images, train_labels=labels, test_images=images, test_labels=labels)
    return path


def measure(app: str, rounds: int, home: Path) -> dict[str, object]:
    """From the end of one round to the end of the next. The first is left out."""
    with Federation(home) as federation:
        federation.open()
        for seed, name in enumerate(SITES):
            federation.add_site(name, write_site(home, seed))
            federation.connect(name)
        for node in federation.nodes.values():
            node.says("SuperNode ID")
        if app == "echo":
            (home / "echo").mkdir()
            (home / "echo/pyproject.toml").write_text(ECHO_PROJECT)
            (home / "echo/echo.py").write_text(ECHO_APP)
            federation.server.env["FEDQUAD"] = str(home / "echo")
        run = federation.run("clients=3 rounds=1000 local.epochs=1 eval.every=0")
        metrics, ends = federation.output / "metrics.jsonl", list[float]()

        def another_round() -> bool:
            assert run.process.poll() is None, run.said
            return metrics.exists() and metrics.read_text().count("\n") > len(ends)

        while len(ends) <= rounds:
            wait_for(another_round, "a round")
            ends.append(time.perf_counter())
        lines = federation.lines()[1 : rounds + 1]
    assert all(len(line["clients"]) == len(SITES) for line in lines)
    training = np.mean([line["client_seconds"] / len(SITES) for line in lines])
    seconds = np.diff(ends)
    return {
        "app": app,
        "rounds": seconds.round(1).tolist(),
        "seconds": round(seconds.mean(), 2),
        "training": round(training, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("app", choices=("echo", "fedquad"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(args.app, args.rounds, Path(scratch))))
