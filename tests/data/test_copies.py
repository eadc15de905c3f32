"""No picture is on both sides of a split."""

import numpy as np
import pytest
from image_files import load
from PIL import Image

from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits import partition_file
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.data.splits.partition_file import SPLIT_FILE


def photo(number):
    """Blurred blots with some grain."""
    rng = np.random.default_rng(number)
    blots = Image.fromarray(rng.integers(20, 236, (5, 5, 3), np.uint8)).resize((48, 48))
    grainy = np.asarray(blots) + rng.normal(0, 4, (48, 48, 1))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def put(root, folder, numbers, suffix="png", side=48):
    (root / folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        name = f"{len(list((root / folder).iterdir()))}.{suffix}"
        photo(number).resize((side, side)).save(root / folder / name)


def which(images, among=40):
    """The number of the photo that each image shows."""
    size = images.pixels.shape[1]
    known = np.stack([photo(i).resize((size, size)) for i in range(among)]).astype(float)
    return [int(np.abs(known - image).sum((1, 2, 3)).argmin()) for image in images.pixels]


@pytest.mark.parametrize(
    ("suffix", "side"),
    [("png", 48), ("bmp", 48), ("jpg", 48), ("webp", 48), ("png", 96), ("jpg", 20)],
)
def test_a_copy_of_a_training_image_is_left_out_and_counted(tmp_path, said, suffix, side):
    put(tmp_path, "train/a", range(8))
    put(tmp_path, "train/b", range(8, 16))
    put(tmp_path, "test/a", [0, 20, 9], suffix, side)  # the last under another class
    put(tmp_path, "val/b", [21, 1, 20], suffix, side)
    data = load(tmp_path, size=32)
    assert (len(data.train), which(data.test)) == (16, [20]) and which(data.val) == [21]
    assert "2 test images are left out" in said.text


@pytest.mark.parametrize("seed", range(4))
def test_held_out_splits_keep_copies_together_across_sites_and_classes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for folder in ("p/train/a", "p/train/b", "q/train/a", "q/train/b"):
        put(tmp_path, folder, rng.integers(40, size=15), rng.choice(["png", "jpg"]))
    cfg = compose(["data=custom", f"data.path={tmp_path}", "eval.validation=0.2"])
    data = load_dataset(cfg.data)
    split, train = split_clients(cfg, data), np.array(which(data.train))
    sides = [set(train[split.train]), set(train[split.validation]), set(which(data.test))]
    assert all(sides) and sum(map(len, sides)) == len(set.union(*sides))
    assert len(data.train) + len(data.test) == 60


def test_patients_who_share_a_picture_stay_together_unless_it_is_a_placeholder(tmp_path):
    rows = [(n, patient) for patient in range(20) for n in (patient, 20 + patient // 2, 39)]
    put(tmp_path, "x", [n for n, _ in rows])
    lines = [f"x/{i}.png,a,{patient}" for i, (_, patient) in enumerate(rows)]
    (tmp_path / "m.csv").write_text("\n".join(["path,label,group", *lines]))
    data = load(tmp_path / "m.csv")
    assert len(data.test) == 8 and len(data.train) == 48  # four patients, without photo 39
    assert not set(which(data.test)) & set(which(data.train))


def test_look_alikes_are_not_copies_and_keep_their_split(tmp_path):
    rng = np.random.default_rng(0)
    for label in "ab":
        (tmp_path / label).mkdir()
        scene = np.asarray(photo(ord(label)))
        for i in range(20):  # one scene from a fixed camera
            shot = (scene + rng.normal(0, 3, (48, 48, 1))).clip(0, 255).astype(np.uint8)
            Image.fromarray(shot).save(tmp_path / f"{label}/{i}.jpg", quality=95)
    data = load(tmp_path)
    assert data.train.groups is None and len(data.test) == 8
    assert data.folder == load(tmp_path, rules=1).folder


def test_published_data_and_stored_runs_keep_their_split(tmp_path):
    put(tmp_path, "train/a", [0, 1])
    put(tmp_path, "test/a", [0])
    assert len(load(tmp_path).test) == 0
    assert len(load(tmp_path, "cifar10").test) == len(load(tmp_path, rules=1).test) == 1


def test_a_split_saved_in_format_1_opens_with_its_images(tmp_path):
    put(tmp_path / "images", "a", [*range(5)] * 2)
    settings = ["data=custom", f"data.path={tmp_path}/images", "clients=2"]
    assert main(["partition", *settings, "data.rules=1", f"output={tmp_path}"]) == 0
    stored = dict(np.load(tmp_path / SPLIT_FILE))
    del stored["rules"]
    np.savez(tmp_path / SPLIT_FILE, **stored)
    saved = compose([*settings, "partition=saved", f"partition.path={tmp_path}"])
    cfg = partition_file.with_saved_rules(saved)
    assert np.array_equal(split_clients(cfg, load_dataset(cfg.data)).owners, stored["owners"])
