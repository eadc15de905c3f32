import tracemalloc

import numpy as np
import pytest
from image_files import load, rows

from fedquad_flwr.errors import FedQuadError

IMAGES = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)


def read(folder, images=IMAGES, labels=(0, 1, 0), **settings):
    arrays = {"images": images, "labels": labels}
    named = {f"{split}_{key}": arrays[key] for split in ("train", "val", "test") for key in arrays}
    named["test_images"] = np.flip(images, 1)  # copies of the training images would be left out
    np.savez_compressed(folder / "a.npz", **named)
    return load(folder / "a.npz", **settings)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (np.array([[1], [0], [1]], np.uint8), ["1", "0", "1"]),
        ([10, -1, 9], ["10", "-1", "9"]),
        ([2.0, 1.0, 2.0], ["2", "1", "2"]),
        (["猫", "dog", "猫"], ["猫", "dog", "猫"]),
        ([b"b", b"a", b"b"], ["b", "a", "b"]),
    ],
)
def test_labels_of_any_kind(tmp_path, labels, names):
    data = read(tmp_path, labels=labels)
    assert [name for _, name in rows(data, "train")] == names
    assert [name for _, name in rows(data, "test")] == names  # and val is in neither


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES / 255,
        IMAGES.astype(np.int64),
        (IMAGES.astype(np.uint16) * 257).astype(">u2"),
        np.asfortranarray(IMAGES),
        IMAGES.transpose(0, 3, 1, 2),
    ],
)
def test_pixels_of_any_type_and_order(tmp_path, images):
    assert np.array_equal(read(tmp_path, images).train.pixels, IMAGES)


def test_grey_and_many_channels(tmp_path):
    assert np.array_equal(read(tmp_path, IMAGES[..., 0]).train.pixels, IMAGES[..., :1])
    bands = np.broadcast_to(np.arange(6, dtype=np.uint8), (3, 8, 8, 6))
    assert np.array_equal(read(tmp_path, bands, size=5, channels=6).train.pixels, bands[:, :5, :5])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"labels": np.full((3, 14), 2)}, "only 1, 0 and -1"),
        ({"labels": [0, 1]}, "for 3 images"),
        ({"labels": [0, 0.5, np.nan]}, "not classes"),
        ({"labels": np.array(["a", "b", None])}, "Python objects"),
        ({"images": np.zeros((3, 28, 28, 28), np.uint8)}, "3-D volumes"),
        ({"images": np.zeros((3, 8, 8, 8, 1), np.uint8)}, "3-D volumes"),
        ({"images": np.zeros((3, 8, 8, 8), np.uint8)}, "3-D volumes.*data.channels=8"),
        ({"images": np.zeros((3, 64), np.uint8)}, "height, width"),
        ({"images": IMAGES * 1j}, "not real numbers"),
    ],
)
def test_what_is_not_one_label_for_a_flat_image_is_refused(tmp_path, arrays, cause):
    with pytest.raises(FedQuadError, match=cause):
        read(tmp_path, **arrays)


def test_wrong_names_and_damage_are_named(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x_train=IMAGES)
    with pytest.raises(FedQuadError, match=r"needs train_images.*'x_train'"):
        load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FedQuadError, match="damaged"):
        load(path)


def test_the_images_are_never_all_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.data.images.parallel.cores", lambda: 1)
    images = np.zeros((8000, 64, 64), np.uint8)
    images[:, 0, :2] = np.stack(np.divmod(np.arange(8000), 256), 1)  # or they would be copies
    np.savez(tmp_path / "a.npz", train_images=images, train_labels=np.arange(8000) % 2)
    tracemalloc.start()
    data = load(tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data.train) == 6400 and peak < images.nbytes / 2
