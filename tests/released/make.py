"""Writes 0.2.0.tar.xz: what that release stored, and what it gave on opening each run.

    git worktree add ../released ff1b4d2
    PYTHONPATH=../released:tools python tests/released/make.py

It runs on that release alone, and is needed only to add a case.
"""

import io  # noqa: I001 (the modules of 0.2.0)
import json
import os
import shutil
import tarfile
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from local_grid import LocalGrid
from PIL import Image

from fedquad_flwr import __version__, cli
from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.federation import population
from fedquad_flwr.federation.messages import DirectLink
from fedquad_flwr.federation.worker import Worker
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.runs.jobs import place_run

ARCHIVE = Path(__file__).resolve().with_name("0.2.0.tar.xz")
CLASSES = ("cat", "dog", "owl")
LIVE = 8  # channels of each layer

# A round is one step of SGD for each client, so that CPUs which round differently stay close.
COMMON = (
    "rounds=3 local.epochs=1 local.batch_size=2000 local.optimizer=sgd local.lr=0.1 "
    "model.embedding=8 model.bn_momentum=0.9 eval.untrained=false "
    "runtime.threads=1 runtime.device=cpu runtime.precision=fp32"
)
SPLIT = "clients=3 eval.validation=0.2 partition.alpha=0.3"
# Each run's images and settings.
RUNS = {
    "moon": ("photos", "method=moon clients=9 participation=0.34 partition=iid"),
    "scaffold": (
        "photos",
        "method=scaffold clients=2 server=momentum local.keep_optimizer=true "
        "local.optimizer=adam local.lr=0.01",
    ),
    "readout": ("photos", "method=fedquad_plus clients=2"),
    "headless": ("photos", "method=fedquad_no_ce clients=2"),
    "split": ("copies", "clients=3 eval.validation=0.2 partition=saved partition.path=split"),
    "16-bit": ("scans", "clients=2 data.size=8"),
    "signed": ("signed", "clients=2"),
    "copies": ("copies", "clients=2"),
    "test-copies": ("test-copies", "clients=2"),
    "lesions": ("lesions/labels.csv", "clients=2"),
    "splits-as-sites": ("sets", ""),
    "digits": (None, "method=fedproc clients=20 participation=0.1"),
}


def write_images(rng):
    def photo(label):
        pixels = rng.integers(200, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., label] += np.uint8(rng.integers(56))  # so that some are hard to tell
        return pixels

    def scan(label):  # twelve bits in a file of sixteen
        return (rng.integers(3000, size=(11, 10)) + 500 * label).astype(np.uint16)

    def signed(label):
        return (rng.integers(3000, size=(8, 8)) + 500 * label).astype(np.int32)

    def fill(folder, count, draw=photo, suffix="png", classes=CLASSES):
        for label, name in enumerate(classes):
            Path("images", folder, name).mkdir(parents=True)
            for number in range(count):
                Image.fromarray(draw(label)).save(f"images/{folder}/{name}/{number}.{suffix}")

    for split, count in (("train", 12), ("val", 3), ("test", 5)):
        fill(f"photos/{split}", count)
    fill("scans", 15, scan)
    fill("signed", 15, signed, "tif")
    for folder, count in (("copies", 8), ("test-copies/train", 10), ("test-copies/test", 3)):
        fill(folder, count)
    for path in list(Path("images/copies").glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem}-again"))
    for path in Path("images/test-copies/train").glob("*/[01].png"):
        shutil.copy(path, f"images/test-copies/test/{path.parent.name}/again-{path.name}")
    fill("lesions", 15)
    rows = [
        f"{name}/{n}.png,{name},{name}-{n // 3},{'train' if n < 12 else 'test'}\n"
        for name in CLASSES
        for n in range(15)
    ]
    Path("images/lesions/labels.csv").write_text("path,label,lesion_id,data set\n" + "".join(rows))
    for folder in ("sets/training_set", "sets/test_set"):
        fill(folder, 10, classes=("cat", "dog", "unlabelled"))
    fill("hospitals/east", 10)
    fill("hospitals/west", 15, classes=CLASSES[:2])


def narrow_network(spec, seed):
    """All but a few channels are zero, and get no gradient, so the files compress well."""
    network = initial_network(spec, seed)
    with torch.no_grad():
        for weight in network.backbone.parameters():
            weight[LIVE:] = 0
            if weight.ndim > 1:
                weight[:, LIVE:] = 0
        network.embedding.weight[:, :LIVE] *= 10
        network.embedding.weight[:, LIVE:] = 0
    return network


def simulate(overrides):
    """As `fedquad train` does, but in this process, where the network is the narrow one."""
    words = overrides.split()
    drive(place_run(Job(compose(words), words), Path.cwd()), DirectLink(Worker(1).handle))


def fedquad(line):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as out:
        assert cli.main(line.split()) == 0
    return out.buffer.getvalue().decode()


def record(name, images, resume, own_test_set=True):
    """What 0.2.0 gives on a stored run. It resumes a copy."""
    given = {
        "images": images,
        "predict": fedquad(f"predict runs/{name} {images}"),
        "evaluate": json.loads(fedquad(f"evaluate runs/{name} {'' if own_test_set else images}")),
    }
    copy = shutil.copytree(f"runs/{name}", f"resumed/{name}")
    resume(f"resume={copy} rounds=4")
    lines = [json.loads(line) for line in Path(copy, "metrics.jsonl").read_text().splitlines()]
    given["resumed"] = {
        "line": lines[-1],
        "summary": json.loads(Path(copy, "summary.json").read_text()),
        "predict": fedquad(f"predict {copy} {images}"),
    }
    if name == "moon":
        before = {client for line in lines[:-1] for client in line["clients"]}
        assert {client in before for client in lines[-1]["clients"]} == {True, False}
    Path(f"expected/{name}.json").write_text(json.dumps(given))
    shutil.copy(f"{copy}/model.safetensors", f"expected/{name}.safetensors")


def write_runs():
    Path("expected").mkdir()
    fedquad(f"partition data=custom data.path=images/copies {SPLIT} seed=7 output=split")
    for name, (images, settings) in RUNS.items():
        data = f"data=custom data.path=images/{images}" if images else ""
        simulate(f"{COMMON} {data} {settings} output=runs/{name}")
        record(name, f"images/{images or 'photos/test'}", simulate)

    hospitals = Path("images/hospitals").resolve()
    LocalGrid(hospitals, Path("sites").resolve()).run(f"{COMMON} method=moon output=runs/deployed")
    copies = shutil.copytree("sites", Path("resumed/sites").resolve())
    record("deployed", "images/hospitals/east", LocalGrid(hospitals, copies).run, False)


def pack(root):
    """The tests put their own folder in the place of /ROOT."""
    for config in root.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace(str(root), "/ROOT"))
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for part in ("images", "split", "runs", "sites", "expected"):
            for path in sorted(Path(part).rglob("*")):
                if path.is_file() and path.suffix != ".html":
                    content = path.read_bytes()
                    assert str(root).encode() not in content, path
                    entry = tarfile.TarInfo(path.as_posix())
                    entry.size = len(content)
                    archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    assert __version__ == "0.2.0" and not hasattr(compose([]).data, "rules"), "not the release"
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        patch.dict(os.environ, FEDQUAD_CACHE=f"{folder}/cache"),
        patch.object(population, "initial_network", narrow_network),
        patch("socket.gethostname", lambda: "hospital"),
        patch("fedquad_flwr.report.run_page.write_run_page"),
    ):
        write_images(np.random.default_rng(0))
        write_runs()
        pack(Path.cwd())
