from pathlib import Path

import numpy as np
import pytest
from image_files import fill, load, write
from PIL import Image

from fedquad_flwr.data.decode import as_array, decode
from fedquad_flwr.data.images import parallel, stream
from fedquad_flwr.errors import FedQuadError

NOISE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


def saved(image, path, **options):
    image.save(path, **options)
    return str(path)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "seen"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("RGBA", (10, 20, 30, 255), "png", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), "png", (255, 255, 255)),
        ("LA", (0, 51), "png", (204, 204, 204)),
        ("P", (200, 0, 50), "gif", (200, 0, 50)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 255, 255)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("I;16B", 257 * 100, "tif", (100, 100, 100)),
        ("I;16", 257 * 100, "pgm", (100, 100, 100)),
        ("F", 0.2, "tif", (51, 51, 51)),
    ],
)
def test_every_mode_gives_what_a_person_sees(tmp_path, mode, colour, suffix, seen):
    image = Image.new(mode, (11, 6), colour)
    for picture in (saved(image, tmp_path / f"a.{suffix}"), as_array(image)):
        assert np.array_equal(decode(picture, 8, 3), np.broadcast_to(seen, (8, 8, 3)))


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    upright = np.zeros((16, 16), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    path = saved(Image.fromarray(np.rot90(upright)), tmp_path / f"a.{suffix}", exif=exif)
    assert np.abs(decode(path, 16, 1)[..., 0].astype(int) - upright).max() < 4


def test_an_array_and_its_file_are_resized_alike(tmp_path):
    path = saved(Image.fromarray(NOISE), tmp_path / "a.png")
    assert np.array_equal(decode(path, 8, 3), NOISE)
    for shape in ((5, 3), (13, 1)):
        assert np.array_equal(decode(path, *shape), decode(NOISE, *shape))


def test_the_shape_is_the_largest_up_to_64(tmp_path):
    write(tmp_path / "a/0.png", side=2)
    assert load(tmp_path).train.pixels.shape == (1, 4, 4, 1)
    saved(Image.new("RGB", (9, 28)), tmp_path / "a/1.png")
    assert load(tmp_path).train.pixels.shape[1:] == (28, 28, 3)
    write(tmp_path / "a/2.png", side=300)
    assert load(tmp_path).train.pixels.shape[1:] == (64, 64, 3)
    assert load(tmp_path, size=100, channels=1).train.pixels.shape[1:] == (100, 100, 1)


def test_all_unreadable_images_are_named_at_once(tmp_path, cache):
    fill(tmp_path, {"a": 2, "b": 2})
    for name in ("a/cut.jpg", "a/cut.png"):
        saved(Image.fromarray(NOISE).resize((64, 64)), tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    (tmp_path / "b/empty.png").touch()
    (tmp_path / "b/scan.dcm").write_bytes(bytes(200))
    page = Image.new("L", (8, 8))
    saved(page, tmp_path / "b/stack.tif", save_all=True, append_images=[page])
    with pytest.raises(FedQuadError, match="5 of 9 images") as caught:
        load(tmp_path)
    for word in ("cut.jpg", "cut.png", "empty.png", "scan.dcm", "3-D volumes"):
        assert word in str(caught.value)
    assert not list(cache.rglob("*.npy"))


def test_a_flood_of_unreadable_images_ends_early_in_one_line(tmp_path):
    asked = []

    def paths():
        for i in range(1_000_000):
            asked.append(i)
            yield f"{tmp_path}/\x1b[2J\n{i}.png"

    with pytest.raises(FedQuadError, match="No such file") as caught:
        list(stream.decoded(paths(), 8, 1))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 600 and len(asked) < 20_000


def test_the_unreadable_images_that_a_line_cannot_name_are_listed_in_a_file(tmp_path):
    for i in range(30):
        (fill(tmp_path, {"a": 1}) / f"a/empty{i}.png").touch()
    with pytest.raises(FedQuadError, match="30 of 31 images") as caught:
        load(tmp_path)
    listed = Path(str(caught.value).rpartition("listed in ")[2]).read_text()
    assert all(f"empty{i}.png" in listed for i in range(30))


def test_an_image_over_the_limit_is_refused(tmp_path):
    (fill(tmp_path, {"a": 1}) / "a/huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(FedQuadError, match=r"huge\.pgm.*limit of 178956970"):
        load(tmp_path)


@pytest.mark.parametrize("settings", [{"size": 3}, {"size": 5000}, {"channels": 0}])
def test_an_impossible_shape_is_refused(tmp_path, settings):
    with pytest.raises(FedQuadError, match=f"data.{next(iter(settings))} must be"):
        load(tmp_path, **settings)


def test_worker_processes_keep_the_order_read_little_ahead_and_end(monkeypatch):
    started, taken = [], []
    start = parallel._start
    monkeypatch.setattr(parallel, "_start", lambda: started.append(start()) or started[-1])
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    monkeypatch.setattr(parallel, "IN_PROCESS_SECONDS", 0)
    monkeypatch.setattr(stream, "BATCH_IMAGES", 2)

    def pictures():
        for level in range(200):
            taken.append(level)
            yield np.full((4, 4), level, np.uint8)

    levels = []
    for batch in stream.decoded(pictures(), 4, 1):
        levels += batch.pixels[:, 0, 0, 0].tolist()
        assert len(taken) - len(levels) <= 20
    assert levels == list(range(200))
    assert started and all(worker.poll() is not None for worker in started)


def test_progress_in_a_log_is_whole_lines(tmp_path, said, monkeypatch):
    monkeypatch.setattr(stream, "LOG_SECONDS", -1)
    load(fill(tmp_path, {"a": 3}))
    assert "Decoding: 100% 3/3" in said.text and "\r" not in said.text
