"""A small run, made without Flower: an untrained backbone, and a head that is fitted to it."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import normalisation
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.evaluation.score import score
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.model_file import save_model

CLASSES = ("<b>bold", "=1+1", '猫, "x"')


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """Holds scans/, outputs/run and headless.safetensors, which has no centre for one class."""
    root, rng = tmp_path_factory.mktemp("project"), np.random.default_rng(0)
    for split in ("train", "test"):
        for label, name in enumerate(CLASSES):
            (folder := root / "scans" / split / name).mkdir(parents=True)
            for i in range(20):
                pixels = rng.integers(150, size=(*rng.integers(8, 30, 2), 3), dtype=np.uint8)
                pixels[..., label] += np.uint8(rng.integers(50))  # so that some are wrong
                Image.fromarray(pixels).save(folder / f"{i}.{'jpg' if i % 2 else 'png'}")
    (root / "cache").mkdir()
    cfg = compose(["data=custom", f"data.path={root}/scans", f"data.cache={root}/cache"])
    cfg.data.size, cfg.runtime.precision = 12, "fp32"
    data = load_dataset(cfg.data)
    spec = ModelSpec("cnn", 16, True, False, data.classes, 12, 3, *normalisation(data.moments))
    network = initial_network(spec, 0).eval()
    centres = score(network, data, None, full=True).train_centres
    network.head.load_state_dict({"weight": 2 * centres, "bias": -centres.square().sum(1)})

    (run := RunFolder(root / "outputs/run")).path.mkdir(parents=True)
    run.write_config(cfg)
    run.write_summary(score(network, data, None, full=True).summary())
    save_model(run.path / "model.safetensors", network, centres, "fp32")
    network.spec, network.head, centres[0] = replace(spec, head=False), None, torch.nan
    save_model(root / "headless.safetensors", network, centres, "fp32")
    return root


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setenv("FEDQUAD_CACHE", str(project / "cache"))


@pytest.fixture
def fedquad(capsys):
    def run(*argv, status=0):
        assert main(list(map(str, argv))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def table():
    """Reads printed CSV."""
    return lambda text: list(csv.DictReader(io.StringIO(text, newline="")))
