import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from image_files import fill, load, rows, write

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data import build
from fedquad_flwr.data.cache import open_dataset
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "images", {"train/a": 2, "train/b": 1, "test/a": 1})


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_changed_file_rebuilds_even_with_its_old_size_and_date(root):
    path = write(root / "test/a/1.bmp", 10)
    first, stat = load(root), path.stat()
    write(path, 20)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = load(root)
    assert (rows(first, "test")[1], rows(second, "test")[1]) == ((10, "a"), (20, "a"))
    assert first.folder != second.folder


def test_added_moved_and_deleted_files_rebuild(root):
    load(root)
    write(root / "train/b/9.png", 9)
    assert rows(load(root), "train")[-1] == (9, "b")
    (root / "train/b").rename(root / "train/c")
    assert load(root).classes == ("a", "c")
    (root / "train/c/9.png").unlink()
    assert len(load(root).train) == 3


def test_the_same_images_elsewhere_share_one_private_folder(root, tmp_path, cache):
    folder = load(root).folder
    assert load(shutil.copytree(root, tmp_path / "copy")).folder == folder
    assert {path.stat().st_mode & 0o077 for path in (cache, cache / "index", folder)} == {0}


def test_a_damaged_cache_is_named_by_a_worker_and_rebuilt_by_a_run(root):
    folder = load(root).folder
    os.truncate(folder / "train_pixels.npy", 150)
    for broken in (folder, folder / "elsewhere"):
        with pytest.raises(FedQuadError, match="missing or damaged"):
            open_dataset(broken)
    assert rows(load(root), "train") == [(0, "a"), (1, "a"), (2, "b")]


def test_runs_that_start_together_decode_once(root, monkeypatch):
    calls, real = [], build.build
    monkeypatch.setattr(build, "build", lambda *args: calls.append(1) or real(*args))
    with ThreadPoolExecutor(4) as pool:
        folders = {data.folder for data in pool.map(load, [root] * 4)}
    assert len(folders) == len(calls) == 1


def test_a_run_killed_while_decoding_leaves_nothing_in_the_way(root, cache):
    killed = python(
        "import os; from fedquad_flwr.data import build, load\n"
        "build._moments = lambda _: os.kill(os.getpid(), 9)\n"
        f"load.load_dataset(load.DataConfig('custom', {str(root)!r}))"
    )
    assert killed.returncode == -signal.SIGKILL and list(cache.rglob("*.partial"))
    assert rows(load(root), "test") == [(3, "a")]
    assert not list(cache.rglob("*.partial"))


def test_too_small_a_disk_is_noticed_before_decoding(root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(FedQuadError, match=r"data\.cache"):
        load(root)


def test_digits_are_split_evenly_and_start_without_heavy_imports():
    data = load_dataset(DataConfig())
    assert data.train.pixels.shape == (1438, 8, 8, 1) and data.train.pixels.max() == 255
    held = np.bincount(data.test.labels)
    assert np.abs(held - 0.2 * (held + np.bincount(data.train.labels))).max() <= 0.5
    values = data.train.pixels.astype(np.int64)
    assert data.moments[:, 0].tolist() == [values.size, values.sum(), (values**2).sum()]
    cached = python(
        "import sys; from fedquad_flwr.data import load; load.load_dataset(load.DataConfig())\n"
        "print({'sklearn', 'torch', 'torchvision', 'PIL'} & set(sys.modules))"
    )
    assert cached.stdout == "set()\n"


@pytest.mark.parametrize(
    ("name", "path", "cause"),
    [("custom", None, "needs data.path"), ("custom", "no", "not exist"), ("digits", ".", "custom")],
)
def test_a_wrong_path_is_refused(name, path, cause):
    with pytest.raises(FedQuadError, match=cause):
        load_dataset(DataConfig(name, path))
