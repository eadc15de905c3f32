"""The archives here are miniatures, with torchvision's checksums replaced by theirs."""

import hashlib
import io
import pickle
import shutil
from urllib.error import URLError

import numpy as np
import pytest
from image_files import load, rows, write
from torchvision.datasets import CIFAR10, CIFAR100

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError

IMAGES = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture(params=[("cifar10", CIFAR10, "labels"), ("cifar100", CIFAR100, "fine_labels")])
def cifar(request, tmp_path, monkeypatch):
    name, official, key = request.param
    folder = tmp_path / official.base_folder
    folder.mkdir()

    def store(file, content):
        (folder / file).write_bytes(pickle.dumps(content))
        return md5(folder / file)

    batch = {"data": IMAGES.transpose(0, 3, 1, 2).reshape(2, -1), key: [0, 1]}
    for split in ("train_list", "test_list"):
        file = getattr(official, split)[0][0]
        monkeypatch.setattr(official, split, [[file, store(file, batch)]])
    meta = official.meta
    monkeypatch.setitem(meta, "md5", store(meta["filename"], {meta["key"]: ["ship", "cat"]}))
    shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, folder.name)
    packed = tmp_path / "packed.tar.gz"

    def serve(request, timeout=None):
        assert getattr(request, "full_url", request) == official.url
        response = io.BytesIO(packed.read_bytes())
        response.url, response.length = official.url, None
        return response

    monkeypatch.setattr("urllib.request.urlopen", serve)
    monkeypatch.setattr(official, "tgz_md5", md5(packed))
    return name, folder, packed


def test_cifar_packed_unpacked_or_downloaded(cifar):
    name, folder, packed = cifar
    for path in (str(folder), str(folder.parent), str(packed), None):
        data = load_dataset(DataConfig(name, path))
        assert np.array_equal(data.train.pixels, IMAGES)
        assert [label for _, label in rows(data, "test")] == ["ship", "cat"]


def test_a_batch_with_another_checksum_is_not_unpickled(cifar, monkeypatch):
    name, folder, _ = cifar
    for file in folder.iterdir():
        file.write_bytes(pickle.dumps({}))
    monkeypatch.setattr(pickle, "loads", None)
    with pytest.raises(FedQuadError, match="not the official"):
        load(folder, name)


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "tiny_imagenet"])
def test_offline_it_says_which_key_to_set(name, monkeypatch):
    def unreachable(url, timeout):
        raise URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", unreachable)
    with pytest.raises(FedQuadError, match=r"no network.*Set data\.path"):
        load_dataset(DataConfig(name))


def test_tiny_imagenet_packed_or_unpacked(tmp_path):
    folder = tmp_path / "tiny-imagenet-200"
    write(folder / "train/n01/images/n01_0.JPEG", 10)
    write(folder / "train/n02/images/n02_0.JPEG", 20)
    write(folder / "val/images/val_0.JPEG", 30)
    write(folder / "test/images/test_0.JPEG", 40)
    (folder / "train/n01/n01_boxes.txt").touch()
    (folder / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t8\t8\n")
    packed = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, folder.name)
    for data in (
        *(load(path, "tiny_imagenet") for path in (folder, tmp_path, packed)),
        load(folder),
    ):
        assert rows(data, "train") == [(10, "n01"), (20, "n02")]
        assert rows(data, "test") == [(30, "n02")]
