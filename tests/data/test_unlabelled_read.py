"""Images without a label: in folders and in manifests, and those that must not be trained on."""

import numpy as np
import pytest
from image_files import write
from table_files import images, save

from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.errors import FedQuadError


def read(path, *overrides):
    cfg = compose(["data=custom", f"data.path={path}", "eval.calibrate=false", *overrides])
    return split_clients(cfg, load_dataset(cfg.data))


def levels(split):
    """The grey levels of each client's unlabelled images."""
    data = split.dataset
    rows = np.concatenate([data.train.pixels, data.unlabelled.pixels])[:, 0, 0, 0]
    return [sorted(rows[each].tolist()) for each in split.unlabelled]


def test_folders(tmp_path, said):
    places = {
        "a/train/x": [1, 2], "a/train/y": [3], "a/test/x": [4], "a/unlabelled": [5, 6, 4],
        "a/test/unlabelled": [7], "a/predictions": [8], "b/Unlabeled_images/deep": [9],
        "unlabelled": [10],
    }  # fmt: skip
    for folder, each in places.items():
        for level in each:
            write(tmp_path / folder / f"{level}.png", level, side=4)
    split = read(tmp_path, "method=fedquad_semi")
    assert (split.dataset.classes, split.dataset.sites) == (("x", "y"), ("a", "b"))
    assert (levels(split), split.sizes.tolist()) == ([[5, 6], [9]], [3, 0])
    assert "Left out 3 files" in said.text and "1 unlabelled images are left out" in said.text

    plain = read(tmp_path, "method=fedavg").dataset
    assert plain.unlabelled is None and "Left out 4 files, unlabelled" in said.text
    assert np.array_equal(plain.moments, split.dataset.moments)
    with pytest.raises(FedQuadError, match="all its images are unlabelled"):
        read(tmp_path / "b", "method=fedavg")


def test_empty_cells_of_a_held_out_patient_are_not_trained_on(tmp_path, said):
    images(tmp_path, 41)
    labelled = [f"{i}.png,{'ab'[i % 2]},p{i}" for i in range(20)]
    blank = [f"{i}.png,,p{i - 20}" for i in range(20, 41)]
    path = save(tmp_path / "all.csv", "path,label,patient", *blank[:5], *labelled, *blank[5:])
    split = read(path, "method=fedsimclr", "clients=1", "eval.validation=0.25")
    trained = split.dataset.train.pixels[split.train, 0, 0, 0].tolist()
    assert len(trained) == 12 and levels(split) == [[*(i + 20 for i in sorted(trained)), 40]]

    plain = read(path, "method=fedavg", "clients=1", "eval.validation=0.25")
    assert "Left out 21 files, unlabelled" in said.text
    assert np.array_equal(plain.dataset.test.pixels, split.dataset.test.pixels)
    assert np.array_equal(plain.train, split.train)


def test_a_manifest_with_no_label_at_all(tmp_path):
    images(tmp_path, 3)
    path = save(tmp_path / "all.csv", "path,label", *(f"{i}.png," for i in range(3)))
    cfg = compose(["data=custom", f"data.path={path}", "data.unlabelled=true"])
    data = load_dataset(cfg.data)
    assert (data.classes, len(data.train), len(data.unlabelled.pixels)) == ((), 0, 3)


def test_each_client_keeps_its_share_of_labels():
    cfg = compose(["method=fedquad_semi", "data.labelled=0.1", "eval.validation=0.1"])
    split = split_clients(cfg, load_dataset(cfg.data))
    held = np.bincount(split.owners[split.owners >= 0])
    assert split.sizes.sum() == round(0.1 * held.sum())
    assert np.abs(split.sizes - 0.1 * held).max() <= 1
    assert (split.sizes + [len(each) for each in split.unlabelled] == held).all()
    assert split.labelled[split.validation].all()
