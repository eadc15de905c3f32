"""What 0.2.0 stored opens whole, and gives what that release gave. make.py wrote the archive."""

import csv
import hashlib
import io
import json
import shutil
import socket
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedquad_flwr.cli import main
from fedquad_flwr.runs.folder import RunFolder
from tools.local_grid import LocalGrid

SIMULATED = (
    *("moon", "scaffold", "readout", "headless", "split", "digits"),
    *("16-bit", "signed", "copies", "test-copies", "lesions", "splits-as-sites"),
)
ALL = (*SIMULATED, "deployed")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("released").resolve()
    with tarfile.open(Path(__file__).with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    for config in root.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace("/ROOT", str(root)))
    # 0.2.0 names the folder of a site's state for the run, the host and the path of the images.
    for state in list(root.glob("sites/*/.state/*")):
        where = f"{socket.gethostname()}{root / 'images/hospitals' / state.parents[1].name}"
        site = hashlib.sha256(where.encode()).hexdigest()[:8]
        state.rename(state.with_name(f"{state.name.split('-')[0]}-{site}"))
    return root


@pytest.fixture
def fedquad(stored, monkeypatch, capsys):
    """Runs a command among the stored files, and returns what it printed."""
    monkeypatch.chdir(stored)

    def run(*words):
        capsys.readouterr()
        code, printed = main(list(map(str, words))), capsys.readouterr()
        assert code == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def then(stored, name):
    return json.loads((stored / f"expected/{name}.json").read_text())


def assert_same_predictions(ours, theirs, within):
    ours, theirs = (list(csv.DictReader(io.StringIO(each))) for each in (ours, theirs))
    assert [row["path"] for row in ours] == [row["path"] for row in theirs]
    for one, other in zip(ours, theirs, strict=True):
        confidence = float(other["confidence"])
        assert float(one["confidence"]) == pytest.approx(confidence, abs=within), one
        # At a half or less, rounding may choose between two classes that are level.
        assert one["label"] == other["label"] or confidence < 0.5 + within, one


def assert_goes_on_as_then(fedquad, name, run, then):
    """The loss is taken before the round's one step, so it is free of kinks and held tightly.
    In the step, rounding can tip a ReLU."""
    line, expected = run.lines[-1], then["resumed"]
    for key in ("round", "clients", "images", "missing"):
        assert line[key] == expected["line"][key]
    assert line["loss"] == pytest.approx(expected["line"]["loss"], rel=1e-4)
    for key in ("status", "rounds", "classes", "train_images", "test_images"):
        assert run.summary[key] == expected["summary"][key]

    start, theirs, ours = map(
        load_file,
        (
            f"runs/{name}/model.safetensors",
            f"expected/{name}.safetensors",
            run.path / "model.safetensors",
        ),
    )
    theirs.setdefault("centres", ours["centres"])  # which a model with a head now has too
    assert {k: t.shape for k, t in ours.items()} == {k: t.shape for k, t in theirs.items()}
    trained = [key for key in theirs if key.startswith("backbone.") and key.endswith("weight")]
    start, theirs, ours = (
        torch.cat([model[key].flatten() for key in trained]) for model in (start, theirs, ours)
    )
    assert (ours - theirs).norm() < 0.01 * (theirs - start).norm()
    predicted = fedquad("predict", run.path, then["images"])
    assert_same_predictions(predicted, expected["predict"], within=0.005)


@pytest.mark.parametrize("name", ALL)
def test_predict(fedquad, name, then):
    predicted = fedquad("predict", f"runs/{name}", then["images"])
    assert_same_predictions(predicted, then["predict"], within=1e-4)


@pytest.mark.parametrize("name", ["deployed"])
def test_predict_with_a_sites_copy_of_the_model(fedquad, name, then):
    predicted = fedquad("predict", f"sites/east/{name}", then["images"])
    assert_same_predictions(predicted, then["predict"], within=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_evaluate(fedquad, name, then):
    images = [then["images"]] if name == "deployed" else []
    ours, theirs = json.loads(fedquad("evaluate", f"runs/{name}", *images)), then["evaluate"]
    assert (ours["classes"], ours["test_images"]) == (theirs["classes"], theirs["test_images"])
    assert ours.get("sites", {}).keys() == theirs.get("sites", {}).keys()
    # These move with any test image or pixel, while rounding can move a count by one image.
    for key in ("intra", "inter"):
        assert ours["embedding"][key] == pytest.approx(theirs["embedding"][key], rel=1e-4)
    one_image = 101 / theirs["test_images"]
    assert ours["accuracy"] == pytest.approx(theirs["accuracy"], abs=one_image)
    centres = pytest.approx(theirs.get("centres_accuracy"), abs=one_image)
    assert ours.get("centres_accuracy") == centres


@pytest.mark.parametrize("names", [("moon", "readout", "headless"), ("deployed",)])
def test_report(fedquad, names, tmp_path, read_run):
    fedquad("report", *(f"runs/{name}" for name in names), "--output", tmp_path)
    with (tmp_path / "report.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["measure"].startswith("accuracy.")]
    expected = [
        (f"accuracy.{kind}", value)
        for name in names
        for kind, value in read_run(f"runs/{name}").summary["accuracy"].items()
        if value is not None
    ]
    assert sorted((row["measure"], float(row["mean"])) for row in rows) == sorted(expected)


@pytest.mark.parametrize("name", SIMULATED)
def test_resume(fedquad, name, then, tmp_path, drive):
    copy = shutil.copytree(f"runs/{name}", tmp_path / name)
    assert_goes_on_as_then(fedquad, name, drive(f"resume={copy}", "rounds=4"), then)


@pytest.mark.parametrize("name", ["deployed"])
def test_resume_at_sites_with_their_stored_state(
    fedquad, name, then, stored, tmp_path, read_run, monkeypatch
):
    monkeypatch.setattr("gc.freeze", lambda: None)  # a site's process lives for one message
    copy = shutil.copytree(f"runs/{name}", tmp_path / name)
    sites = shutil.copytree("sites", tmp_path / "sites")
    LocalGrid(stored / "images/hospitals", sites).run(f"resume={copy} rounds=4")
    assert_goes_on_as_then(fedquad, name, read_run(copy), then)
    for site in ("east", "west"):
        assert read_run(sites / site / name).model == read_run(copy).model


@pytest.mark.parametrize("name", ["readout", "headless", "16-bit"])
def test_a_new_run_starts_from_its_model(fedquad, name, then, drive):
    data = RunFolder(f"runs/{name}").config().data
    start = ("data=custom", f"data.path={data.path}", "clients=3", "eval.scores=[head]")
    run = drive(*start, f"model.init=runs/{name}", "rounds=0")
    assert_same_predictions(fedquad("predict", run.path, then["images"]), then["predict"], 1e-4)


def test_a_saved_split_serves_a_new_run(fedquad, drive, read_run):
    """Its images have copies, which 0.2.0 split differently."""
    run = drive(
        *("data=custom", "data.path=images/copies", "partition=saved", "partition.path=split"),
        *("clients=3", "participation=1", "eval.validation=0.2", "rounds=1"),
    )
    then = read_run("runs/split")
    assert run.summary["test_images"] == then.summary["test_images"]
    for key in ("clients", "images"):
        assert run.lines[0][key] == then.lines[0][key]
