import unicodedata

import numpy as np
import pytest
from image_files import fill, load, rows, write

from fedquad_flwr.cli import main
from fedquad_flwr.data.dataset import sorted_names
from fedquad_flwr.errors import FedQuadError


def test_a_class_missing_from_the_test_split_shifts_no_label(tmp_path):
    data = load(fill(tmp_path, {"train/ant": 1, "train/bee": 1, "train/cat": 1, "test/cat": 1}))
    assert rows(data, "train") == [(0, "ant"), (1, "bee"), (2, "cat")]
    assert rows(data, "test") == [(3, "cat")]


def test_clutter_is_neither_a_class_nor_an_image(tmp_path, said):
    fill(tmp_path, {"a": 1, "b": 1, ".ipynb_checkpoints": 1, "a/.thumbs": 1, "__MACOSX/a": 1})
    for name in (".DS_Store", "a/._0.png", "a/Thumbs.db", "b/desktop.ini", "b/notes.txt"):
        (tmp_path / name).write_text("x")
    (tmp_path / "empty").mkdir()
    write(tmp_path / "preview.png")
    data = load(tmp_path)
    assert data.classes == ("a", "b")
    assert rows(data, "train") == [(0, "a"), (1, "b")]
    assert "notes.txt" in said.text and "preview.png" in said.text


def test_without_a_test_split_each_class_gives_its_share(tmp_path):
    data = load(fill(tmp_path, {"a": 20, "train": 10}))  # a class may be called train
    assert data.classes == ("a", "train")
    assert np.bincount(data.test.labels).tolist() == [4, 2]
    assert sorted(level for level, _ in rows(data, "train") + rows(data, "test")) == [*range(30)]


def test_a_val_split_validates_beside_a_test_split(tmp_path, said):
    data = load(fill(tmp_path, {"Train/a": 1, "validation/a": 1, "TEST/a": 1}))
    assert (rows(data, "train"), rows(data, "test")) == ([(0, "a")], [(2, "a")])
    assert "val split serve for validation" in said.text


def test_a_val_split_stands_in_for_a_test_split_without_labels(tmp_path, said):
    data = load(fill(tmp_path, {"train/a": 1, "val/a": 1, "test": 1}))
    assert (rows(data, "train"), rows(data, "test")) == ([(0, "a")], [(1, "a")])
    assert "val split serves" in said.text


def test_a_site_is_the_same_alone_and_among_others(tmp_path):
    layout = {"s10/b": 9, "s10/c10": 7, "s10/c9": 11, "s2/a": 12, "s2/c9": 6, "one class/b": 8}
    layout |= {"given/train/z": 3, "given/test/a": 2, "none/train/a": 6, "none/test": 0}
    whole = load(fill(tmp_path, layout))
    assert whole.sites == ("given", "none", "one class", "s2", "s10")
    moments = 0
    for i, site in enumerate(whole.sites):
        alone = load(tmp_path / site).relabelled(whole.classes)
        assert (len(alone.test) == 0) == (site == "none")
        for part, pooled in ((alone.train, whole.train), (alone.test, whole.test)):
            assert np.array_equal(part.pixels, pooled.pixels[pooled.sites == i])
            assert np.array_equal(part.labels, pooled.labels[pooled.sites == i])
        moments += alone.moments
    assert np.array_equal(moments, whole.moments)


def test_sites_need_no_split_folders_when_they_share_classes(tmp_path, said):
    data = load(fill(tmp_path, {"x/cat": 1, "x/dog": 1, "y/dog": 1}))
    assert (data.sites, data.train.sites.tolist()) == (("x", "y"), [0, 0, 1])
    assert rows(data, "train") == [(0, "cat"), (1, "dog"), (2, "dog")]
    assert "Read as sites" in said.text


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["x/cat", "y/dog"], "could be 'x' or 'cat'"),
        (["train/x/cat", "train/x/dog", "train/y/cat"], "could be 'x' or 'cat'"),
        (["x", "x/cat", "x/dog", "y/cat"], "could be 'x' or 'cat'"),
        (["train/cat", "extra/cat"], "'extra' beside"),
        (["train", "test"], "no images in class folders"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "no images in class folders"),
        (["."], "no images in class folders.*name the folder above it"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, folders, cause):
    with pytest.raises(FedQuadError, match=cause):
        load(fill(tmp_path, dict.fromkeys(folders, 1)))


def test_sub_folders_of_a_class_belong_to_it(tmp_path):
    data = load(fill(tmp_path, {"train/a/p1": 1, "train/a/p2": 1, "train/b/p3": 1, "test": 0}))
    assert rows(data, "train") == [(0, "a"), (1, "a"), (2, "b")]


def test_names_from_a_mac_and_from_linux_agree(tmp_path):
    mac = unicodedata.normalize("NFD", "bénin")
    data = load(fill(tmp_path, {"train/bénin": 1, "train/猫": 1, f"test/{mac}": 1}))
    assert (data.classes, rows(data, "test")) == (("bénin", "猫"), [(2, "bénin")])
    assert sorted_names(["10", "9", mac, "bénin", "09"]) == ("09", "9", "10", "bénin")
    with pytest.raises(FedQuadError, match="unknown classes '猫'"):
        data.relabelled([mac, "dog"])


def test_bad_links_are_named(tmp_path):
    link = fill(tmp_path, {"a": 1}) / "a/link"
    link.symlink_to(tmp_path)
    with pytest.raises(FedQuadError, match="link to a folder that contains it"):
        load(tmp_path)
    link.unlink()
    link.symlink_to(tmp_path / "unmounted")
    with pytest.raises(FedQuadError, match="leads nowhere"):
        load(tmp_path)


def test_check_says_what_is_there_and_warms_the_cache(tmp_path, capsys, monkeypatch):
    root = fill(tmp_path / "a, b=c", {"train/common": 6, "train/rare": 4, "test/common": 2})
    assert main(["check", str(root), "data.size=12"]) == 0
    out = capsys.readouterr().out
    assert "10 for training, 2 for testing" in out and "data.size=12 data.channels=1" in out
    assert ["6", "2", "common"] in [line.split() for line in out.splitlines()]
    assert out.endswith("Under 5 training images: 'rare'\n")
    monkeypatch.setattr("fedquad_flwr.data.build.build", None)
    assert len(load(root, size=12, channels=1).train) == 10
