"""A split's folder is never a site or a class, and any tree is walked quickly."""

import numpy as np
import pytest
from image_files import fill, write
from table_files import listed, listing

from fedquad_flwr.data.readers.walk import walk_images
from fedquad_flwr.errors import FedQuadError


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("Train Data", "Testing Images"),
        ("trainset", "holdout"),
        ("1_train", "2_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("entraînement", "テスト"),
    ],
)
def test_split_folders_by_any_name(tmp_path, train, test):
    fill(tmp_path / "site", {f"{split}/{name}": 1 for split in (train, test) for name in "ab"})
    expected = {
        (f"{folder}/{name}/0.png", name, split)
        for folder, split in ((train, "train"), (test, "test"))
        for name in "ab"
    }
    assert set(listed(tmp_path / "site")) == expected
    assert listing(tmp_path / "site").sites is None and set(listing(tmp_path).sites) == {"site"}


def test_a_stored_run_keeps_its_sites(tmp_path):
    fill(tmp_path, {f"{site}/{name}": 1 for site in ("training_set", "test_set") for name in "ab"})
    assert set(listing(tmp_path, rules=1).sites) == {"training_set", "test_set"}


@pytest.mark.parametrize("folder", ["unlabelled", "Unlabeled_images", "unsorted/x", "no label"])
def test_unlabelled_images_are_left_out(tmp_path, folder):
    for i, prefix in enumerate(("", "train/")):
        root = fill(tmp_path / str(i), {f"{prefix}a": 1, f"{prefix}b": 1, folder: 2})
        found = listing(root)
        assert found.labels == ["a", "b"] and "2 files, unlabelled" in found.notes[0]


@pytest.mark.parametrize(
    "folders",
    [
        ["cat", "dog", "test"],
        ["cat", "cat/val", "dog"],
        ["oslo/a", "oslo/b", "oslo_test/a", "oslo_test/b"],
        ["x_train/a", "x_train/b", "y_test/a", "y_test/b"],
        ["x_train", "x_test"],
        ["train/a", "train/val", "test/a"],
        ["train/a", "train/b", "train/test/a"],
    ],
)
def test_a_folder_that_could_be_a_split_stops(tmp_path, folders):
    with pytest.raises(FedQuadError, match="train/CLASS/"):
        listing(fill(tmp_path, dict.fromkeys(folders, 1)))


@pytest.mark.parametrize("names", [["bullet_train", "test_tube"], ["invalid", "valid"]])
def test_classes_that_only_sound_like_splits(tmp_path, names):
    assert listing(fill(tmp_path, dict.fromkeys(names, 1))).labels == names


def test_an_npz_s_splits_by_any_name(tmp_path):
    pixels, arrays = np.zeros((1, 4, 4), np.uint8), {}
    for prefix in ("training", "valid", "Test"):
        arrays |= {f"{prefix}_images": pixels, f"{prefix}_labels": [0]}
    np.savez(tmp_path / "a.npz", **arrays)
    assert listing(tmp_path / "a.npz").splits == ["train", "val", "test"]


def refused_by_both(root, cause):
    for read in (listing, lambda path: list(walk_images(str(path)))):
        with pytest.raises(FedQuadError, match=cause):
            read(root)


def test_deep_nesting_is_refused(tmp_path):
    folder = tmp_path
    for _ in range(600):
        (folder := folder / "a").mkdir()
    refused_by_both(tmp_path, "nested over 64 deep")
    while folder != tmp_path:  # shutil.rmtree is recursive too
        folder.rmdir()
        folder = folder.parent


def test_doubled_links_are_refused(tmp_path):
    write(tmp_path / "14/0.png")
    for level in reversed(range(14)):
        (tmp_path / str(level)).mkdir()
        for name in "xy":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    refused_by_both(tmp_path / "0", "again and again")
    assert len(list(walk_images(str(tmp_path / "0"), strict=False))) <= 6


def test_sites_may_link_to_one_test_set(tmp_path):
    fill(tmp_path, {"shared/a": 1} | {f"sites/{i}/train/a": 1 for i in range(5)})
    for i in range(5):
        (tmp_path / f"sites/{i}/test").symlink_to(tmp_path / "shared")
    assert listing(tmp_path / "sites").splits.count("test") == 5
