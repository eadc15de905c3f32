"""Run folders with made-up scores."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import yaml

from fedquad_flwr.config.schema import Config

METHODS = {
    "fedquad": {"beta": 0.5, "m1": 1.0, "m2": 0.5},
    "fedquad_no_ce": {"beta": 0.5, "m1": 1.0, "m2": 0.5},
    "moon": {"mu": 1.0},
}


def scores(accuracy, head=True):
    values = {"head": accuracy if head else None, "knn": accuracy + 1, "probe": accuracy + 2}
    shape = {"intra": 2.0, "inter": accuracy / 10, "separation": accuracy / 20, "effective_rank": 9}
    return {"accuracy": values, "balanced_accuracy": values, "embedding": shape}


def write_run(folder, method="fedavg", accuracy=50.0, summary=None, classes="abc", **settings):
    """Dotted keys are spelt with two underscores."""
    config = asdict(Config(clients=10, rounds=2, output=str(folder)))
    config["method"] = {"name": method, "sampler": "batch", **METHODS.get(method, {})}
    for key, value in settings.items():
        group, _, name = key.rpartition("__")
        (config[group] if group else config)[name] = value
    head, rng, count = method not in ("supcon", "fedquad_no_ce"), np.random.default_rng(0), 60
    results = {
        "format": 1,
        "status": "finished",
        "mode": "simulation",
        "classes": list(classes),
        **scores(accuracy, head),
        "per_class_accuracy": {"head": None, "knn": [accuracy] * len(classes), "probe": None},
        "untrained": scores(10.0 + 2 * config["seed"], head),
    }
    lines = [
        {"round": n + 1, "clients": [0, n + 1], "dropped": [5], "missing": {"4": "late"}, "loss": 1}
        | scores(accuracy / 2, head)
        for n in range(config["rounds"])
    ]
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "summary.json").write_text(json.dumps(results | (summary or {})))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    np.savez(
        folder / "analysis.npz",
        split=rng.integers(0, 5, (config["clients"], len(classes))),
        embeddings=rng.normal(size=(count, 4)),
        labels=np.arange(count) % len(classes),
        confusion_knn=np.eye(len(classes), dtype=int),
    )
    return folder


@pytest.fixture
def make_run(tmp_path):
    def make(*args, **settings):
        return write_run(tmp_path / f"run{len(list(tmp_path.glob('run*'))):02}", *args, **settings)

    return make
