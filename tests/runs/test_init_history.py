"""`model.init` never tests or calibrates on an image that trained the earlier model."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.history import History, Role
from fedquad_flwr.data.splits.holdout import hold_out
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.inference.evaluate import evaluate
from fedquad_flwr.runs.folder import RunFolder

QUICK = "clients=2 participation=1 local.epochs=1 rounds=1 eval.scores=[head] data=custom"


def add(folder, month, classes="ab", count=50):
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([month, ord(name)])
        for i in range(count):
            pixels = rng.integers(256, size=(8, 8), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{i}-{month}.png")


def pictures(pixels):
    return {image.tobytes() for image in pixels}


def parts(run):
    """The run's training, held-out and test images."""
    cfg = RunFolder(run.path).config()
    data = load_dataset(cfg.data, history=History.read(run.path / "init_history.npy"))
    split = split_clients(cfg, data)
    assert data.folder.name == run.summary["data_id"]
    assert len(split.train) == run.summary["train_images"]
    train = data.train.pixels
    return tuple(map(pictures, (train[split.train], train[split.validation], data.test.pixels)))


@pytest.fixture
def train(drive, tmp_path):
    add(tmp_path / "images", month=1)
    return lambda *more: drive(*QUICK.split(), f"data.path={tmp_path / 'images'}", *more)


@pytest.mark.parametrize("held", ["eval.calibration_share=0.25", "eval.validation=0.25"])
def test_old_images_keep_their_sides_and_new_ones_are_shared_out(train, tmp_path, held):
    run = train(held)
    for month, classes in ((2, "ab"), (3, "bc")):
        before = parts(run)
        add(tmp_path / "images", month, classes, count=20)
        run = train(held, f"model.init={run.path}", f"seed={month}")
        now = parts(run)
        assert all(old < new for old, new in zip(before, now, strict=True))
        assert [len(new - old) for old, new in zip(before, now, strict=True)] == [24, 8, 8]
    scored = evaluate(load(run.path))
    assert scored["accuracy"]["head"] == run.summary["accuracy"]["head"]


def test_the_same_images_have_the_same_split_under_any_seed(train):
    earlier = train("eval.calibration_share=0.25")
    run = train("eval.calibration_share=0.25", f"model.init={earlier.path}", "seed=1")
    assert parts(run) == parts(earlier) and run.summary["data_id"] == earlier.summary["data_id"]


def test_a_given_test_split_loses_what_any_forebear_trained_on(train, tmp_path, said):
    first, other = train(), tmp_path / "other"
    add(other / "train", month=2)
    second = train(f"model.init={first.path}", f"data.path={other}/train")
    shutil.copytree(tmp_path / "images", other / "test")
    third = train(f"model.init={second.path}", f"data.path={other}")
    assert parts(third)[2] == parts(first)[2]
    assert "80 test or val images are left out" in said.text


def test_it_says_when_it_cannot_tell(train, said):
    earlier = train()
    start, history = f"model.init={earlier.path}", earlier.path / "history.npy"
    train(start, "rounds=0")
    assert "can't be recognised" not in said.text
    train(start, "rounds=0", "data.size=12")
    assert "another size or range" in said.text
    history.write_bytes(history.read_bytes()[:200])
    with pytest.raises(FedQuadError, match=r"history.npy, which lists .* is damaged"):
        train(start)
    history.unlink()
    train(start, "rounds=0")
    assert "no history.npy lies beside it" in said.text


def test_new_images_of_a_patient_who_was_trained_on_are_not_tested(tmp_path):
    def dataset(months, history=None):
        rows = [f"{c}/{i}-{m}.png,{c},{c}{i}" for c in "ab" for i in range(50) for m in months]
        (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
        return load_dataset(DataConfig("custom", str(tmp_path / "list.csv")), history=history)

    for month in (1, 2):
        add(tmp_path, month)
    first = dataset([1])
    second = dataset([1, 2], History.after(first, np.arange(len(first.train)), None))
    assert pictures(first.test.pixels) < pictures(second.test.pixels) and len(second.test) == 40


@pytest.mark.parametrize("seed", range(20))
def test_no_held_out_group_has_an_image_that_was_trained_on(seed):
    rng = np.random.default_rng(seed)
    labels, groups, roles = (rng.integers(most, size=200) for most in (4, 120, len(Role)))
    held = hold_out(labels, groups, 0.2, rng, roles.astype(np.uint8))
    assert held.any() and not np.isin(groups[held], groups[roles == Role.TRAINED]).any()
