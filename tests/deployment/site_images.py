"""Small site folders, and the simulation that a deployment of them must equal."""

import numpy as np
from PIL import Image

from fedquad_flwr.client.worker import WORK
from fedquad_flwr.config.compose import compose
from fedquad_flwr.queries.messages import BadReply, DirectLink
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.simulation.worker import SimulatedWorker

CLASSES = ("cat", "dog", "owl", "猫 =x")
SITES = {
    "east": {"cat": 15, "dog": 10},
    "north": {"dog": 10, "owl": 20},
    "west": {"cat": 10, "owl": 10, "猫 =x": 15},
}


def write_site(folder, counts, size=12, grey=False, split="train"):
    rng = np.random.default_rng(list(f"{folder.name}{split}".encode()))
    for name, count in counts.items():
        (folder / split / name).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(120, size=(size, size, 3), dtype=np.uint8)
            pixels[..., CLASSES.index(name) % 3] += 100
            image = Image.fromarray(pixels).convert("L" if grey else "RGB")
            image.save(folder / split / name / f"patient-{i}.png")
    return folder


def write_sites(root, sites=SITES):
    for name, counts in sites.items():
        write_site(root / name, counts)
    return root


def simulate(root, output, overrides):
    rehearsal = ["data=custom", f"data.path={root}", "privacy.min_class_count=5"]
    cfg = compose([*rehearsal, f"output={output}", *overrides.split()])
    return drive(cfg, DirectLink(SimulatedWorker(1).handle))


def simulate_without(gone, monkeypatch, root, output, overrides):
    """The model of a simulation in which, by round, the clients of `gone` fail."""
    train = WORK["train"]

    def train_or_fail(order, client, executor):
        if client in gone.get(order.task.round, ()):
            raise BadReply("killed")
        return (yield from train(order, client, executor))

    monkeypatch.setitem(WORK, "train", train_or_fail)
    simulate(root, output, overrides)
    return (output / "model.safetensors").read_bytes()
