"""Features of a frozen backbone are computed once, and the cache changes no result."""

import copy
import multiprocessing
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedquad_flwr.evaluation.feature_cache import FeatureCache
from fedquad_flwr.models.network import Network, initial_network
from fedquad_flwr.models.spec import ModelSpec

CNN = ModelSpec("cnn", 8, True, True, ("a", "b"), 16, 3, (128.0,) * 3, (64.0,) * 3)
VIT = replace(CNN, backbone="timm/test_vit", size=24, backbone_size=32)
TUNED = replace(VIT, frozen=False, tuned_blocks=2)


def images(spec, count=37):
    shape = (count, spec.size, spec.size, spec.channels)
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def cached(network, root):
    network = copy.deepcopy(network)
    network.cache = FeatureCache(root)
    return network


def stored_rows(root):
    [path] = root.glob("features/*.sqlite")
    with closing(sqlite3.connect(path)) as table:
        return table.execute("SELECT count(*) FROM features").fetchone()[0]


@pytest.mark.parametrize("spec", [CNN, VIT, TUNED], ids=["cnn", "vit", "tuned"])
def test_the_bits_are_the_same_however_images_are_shared_out(spec, tmp_path):
    network, pixels = Network(spec, pretrained=False).eval(), images(spec)
    whole = FeatureCache(tmp_path / "whole")(network, pixels, False)
    for seed in range(2):
        rng, cache = np.random.default_rng(seed), FeatureCache(tmp_path / str(seed))
        parts = np.split(rng.permutation(len(pixels)), [1, *sorted(rng.choice(35, 3, False) + 2)])
        with ThreadPoolExecutor(3) as pool:
            found = [pool.submit(cache, network, pixels[part], False) for part in parts]
        assert all(map(torch.equal, (f.result() for f in found), (whole[p] for p in parts)))
        assert stored_rows(tmp_path / str(seed)) == len(pixels)
    # Without a cache, the backbone's own `forward` runs.
    torch.testing.assert_close(cached(network, tmp_path / "whole")(pixels), network(pixels))


def test_a_run_in_bf16_gets_the_features_of_fp32(tmp_path):
    network, pixels = Network(VIT, pretrained=False).eval(), images(VIT, 3)
    in_bf16 = cached(network, tmp_path)
    in_bf16.bf16 = True
    torch.testing.assert_close(in_bf16.features_of(pixels), network.features_of(pixels))


def test_other_weights_or_preprocessing_never_get_old_rows(tmp_path):
    pixels = images(CNN, 3)
    darker = initial_network(replace(CNN, mean=(50.0,) * 3), 0)
    for network in (initial_network(CNN, 0), initial_network(CNN, 1), darker):
        fresh = cached(network, tmp_path / str(id(network)))
        assert torch.equal(cached(network, tmp_path).features_of(pixels), fresh.features_of(pixels))
    assert len(list(tmp_path.glob("features/*"))) == 3


def _killed_while_writing(path, written):
    table = sqlite3.connect(path)
    table.execute("PRAGMA cache_size = 1")  # so that half of the change reaches the file
    table.execute("UPDATE features SET row = zeroblob(length(row))")
    written.set()
    multiprocessing.Event().wait(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_writer_spoils_nothing(tmp_path, said):
    network, pixels = cached(initial_network(CNN, 0), tmp_path), images(CNN, 200)
    before, context = network(pixels), multiprocessing.get_context("fork")
    [path], written = tmp_path.glob("features/*"), context.Event()
    content = path.read_bytes()
    writer = context.Process(target=_killed_while_writing, args=(path, written))
    writer.start()
    assert written.wait(60)
    writer.kill()
    writer.join()
    assert path.read_bytes() != content
    assert torch.equal(network(pixels), before) and not said.text


def test_a_damaged_file_or_a_full_disk_only_costs_time(tmp_path, said, monkeypatch):
    network, pixels = initial_network(CNN, 0), images(CNN, 5)
    expected = cached(network, tmp_path)(pixels)
    next(tmp_path.glob("features/*")).write_bytes(b"not a database" * 100)
    assert torch.equal(cached(network, tmp_path)(pixels), expected)

    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**6))
    assert torch.equal(cached(network, tmp_path / "full")(pixels), expected)
    assert stored_rows(tmp_path / "full") == 0
    assert said.text.count("Features are computed anew") == 2
