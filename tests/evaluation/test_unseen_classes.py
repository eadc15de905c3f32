"""Retrieval in whole runs, with and without `data.unseen_classes`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from test_retrieval import by_the_library

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.deployment.setup import set_up_deployment
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.inference.evaluate import evaluate
from fedquad_flwr.report.run_page import run_page
from fedquad_flwr.report.runs import read_run
from fedquad_flwr.report.study import Study
from fedquad_flwr.report.study_report import StudyReport

SEEN, UNSEEN = ["1", "2"], ["9", "10"]
SMALL = ("data=custom", "clients=2", "participation=1", "rounds=1", "eval.scores=[head]")


def write(root, names, white=3000, seed=0):
    """16-bit images, so that the range of pixel values is measured too."""
    rng = np.random.default_rng(seed)
    for name in names:
        for split, count in (("train", 15), ("val", 10), ("test", 8)):
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = rng.integers(white, size=(8, 8), dtype=np.uint16)
                pixels[int(name) % 8] //= 3
                Image.fromarray(pixels).save(root / split / name / f"{i}.png")
    return root


def expected(run, folders):
    paths, embeddings = load(run.path).embed(folders)
    labels = torch.tensor([int(path.split("/")[-2]) for path in paths])
    return pytest.approx(by_the_library(torch.from_numpy(embeddings), labels), abs=0.01)


def test_a_run_is_as_if_the_unseen_classes_were_not_there(drive, tmp_path):
    seen = write(tmp_path / "seen", SEEN)
    both = write(shutil.copytree(seen, tmp_path / "both"), UNSEEN, white=60000, seed=1)
    recipe = (*SMALL, "method=fedquad_plus", "eval.untrained=true")
    plain = drive(*recipe, f"data.path={seen}")
    run = drive(*recipe, f"data.path={both}", "data.unseen_classes=0.5")
    assert run.model == plain.model and run.summary["calibration"]["images"] == 20
    assert (run.summary["classes"], run.summary["unseen_classes"]) == (SEEN, UNSEEN)

    assert plain.summary["retrieval"] == expected(plain, seen / "test")
    assert run.summary["retrieval"] == expected(run, [both / "test" / name for name in UNSEEN])
    for each, data in ((plain, seen), (run, both)):
        for path in (None, data):
            again = evaluate(load(each.path), path)
            assert again["retrieval"] == pytest.approx(each.summary["retrieval"], abs=0.01)
            assert again["accuracy"] == each.summary["accuracy"]
    alone = evaluate(load(run.path), write(tmp_path / "alone", UNSEEN, 60000, 1))
    assert alone == {"retrieval": again["retrieval"], "unseen_classes": UNSEEN}

    score, floor = (s["retrieval"]["map_at_r"] for s in (run.summary, run.summary["untrained"]))
    remark = f"among 2 unseen classes; untrained: {floor:.2f}"
    assert ("MAP@R (%)", f"{score:.2f}", remark) in run_page(read_run(run.path)).cards
    tables = StudyReport(Study([run.path]), False).headline_tables()
    [table] = (each for each in tables if each.title.startswith("MAP@R"))
    assert [row[1] for row in table.rows] == [f"{score:.2f} (n=1)", f"{floor:.2f} (n=1)"]
    assert "data.unseen_classes=0.5" in table.context


@pytest.mark.parametrize(("share", "first"), [(0.2, 8), (0.25, 7), (0.5, 5), (0.8, 2)])
def test_the_last_classes_keep_their_test_images(share, first):
    whole, data = (load_dataset(DataConfig(unseen_classes=each)) for each in (0.0, share))
    assert data.classes + data.unseen_classes == whole.classes and len(data.classes) == first
    assert np.array_equal(data.unseen.pixels, whole.test.pixels[whole.test.labels >= first])
    assert np.array_equal(data.train.pixels, whole.train.pixels[whole.train.labels < first])


@pytest.mark.parametrize("share", [0.01, 0.1, 0.9])
def test_each_side_needs_two_classes(share):
    with pytest.raises(FedQuadError, match=r"data.unseen_classes=.* of 10 classes"):
        load_dataset(DataConfig(unseen_classes=share))


def test_real_sites_refuse_it():
    with pytest.raises(FedQuadError, match=r"data.unseen_classes .* only a simulation"):
        set_up_deployment(compose(["data.unseen_classes=0.5"]), None, None)
