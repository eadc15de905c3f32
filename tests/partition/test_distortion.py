"""Feature skew and label noise."""

import shlex

import numpy as np
import pytest

from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.cache import open_dataset
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.distortion import photographed
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.report.study import Study


def split_of(*overrides):
    cfg = compose(list(overrides))
    return split_clients(cfg, load_dataset(cfg.data))


def test_label_noise_spares_the_clean_clients_and_the_test_and_validation_images():
    noise = ("partition.label_noise=0.6", "partition.noisy_clients=0.3")
    split = split_of("partition=iid", "eval.validation=0.2", *noise)
    clean, seen = split.source, open_dataset(split.dataset.folder)  # as a worker opens it
    wrong = seen.train.labels != clean.train.labels
    shares = sorted(wrong[rows].mean() for rows in split.clients)
    assert shares[:7] == [0] * 7 and np.mean(shares[7:]) == pytest.approx(0.6, abs=0.08)
    assert set((seen.train.labels - clean.train.labels)[wrong] % 10) == set(range(1, 10))
    assert len(split.validation) and not wrong[split.validation].any()
    assert np.array_equal(seen.test.labels, clean.test.labels)
    assert np.array_equal(seen.train.pixels, clean.train.pixels)
    assert np.array_equal(split.owners, split_of("partition=iid", "eval.validation=0.2").owners)


def test_a_camera_by_hand():
    pixels, rng = np.full((1, 100, 100, 2), 51, np.uint8), np.random.default_rng(0)
    quiet = photographed(pixels, np.float32([[2, 0, 5, 100]]), rng)  # 0.2² × 5, and × 100
    assert quiet[0, 0, 0].tolist() == [51, 255]
    noisy = photographed(pixels, np.float32([[1, 0.04, 1, 1]]), rng)
    assert noisy.std() == pytest.approx(0.04 * 255, rel=0.03)


def test_feature_skew_gives_each_client_its_own_camera():
    split = split_of("partition=feature_skew", "partition.feature_skew=1", "eval.validation=0.1")
    clean, seen = split.source, open_dataset(split.dataset.folder)
    cameras = split.distortion.cameras(10, clean.train.pixels.shape[-1])
    brightness = []
    for rows, camera in zip(split.clients, cameras, strict=True):
        expected = photographed(clean.train.pixels[rows], camera[None], np.random.default_rng(0))
        brightness.append(seen.train.pixels[rows].mean())
        assert brightness[-1] == pytest.approx(expected.mean(), abs=1)
    assert max(brightness) > 1.5 * min(brightness)
    for kept in (lambda d: d.train.pixels[split.validation], lambda d: d.test.pixels):
        assert np.array_equal(kept(seen), kept(clean))
    assert np.array_equal(seen.train.labels, clean.train.labels)


def test_a_saved_split_keeps_its_distortion_under_another_seed(tmp_path, capsys):
    settings = ["partition.feature_skew=0.5", "partition.label_noise=0.3", "seed=4"]
    assert main(["partition", *settings, f"output={tmp_path}"]) == 0
    printed, made = capsys.readouterr().out, split_of(*settings)
    wrong = (made.dataset.train.labels != made.source.train.labels).sum()
    assert f"{wrong} training labels are wrong" in printed and "label_noise=0.3" in printed
    command = shlex.split(printed.splitlines()[-1])[2:]
    saved = split_of(*command, "seed=9", f"data.cache={tmp_path / 'cache'}")
    assert np.array_equal(saved.dataset.train.labels, made.dataset.train.labels)
    assert np.array_equal(saved.dataset.train.pixels, made.dataset.train.pixels)
    with pytest.raises(FedQuadError, match="label_noise would have no effect"):
        compose([*command, "partition.label_noise=0.1"])
    with pytest.raises(FedQuadError, match="noisy_clients would have no effect"):
        compose(["partition.noisy_clients=0.5"])


def test_runs_train_on_the_noise_and_their_seeds_are_averaged(drive, federation):
    common = ("method=fedavg", "clients=1", "participation=1", "rounds=1", "eval.scores=[head]")
    noise = "partition.label_noise=1"
    clean, *noisy = drive(*common), drive(*common, noise), drive(*common, noise, "seed=1")
    assert clean.summary["accuracy"]["head"] > 50 and noisy[0].summary["accuracy"]["head"] < 10
    assert federation(*common, noise, rounds=1).lines[0]["loss"] == noisy[0].lines[0]["loss"]
    study = Study([run.path for run in (clean, *noisy)])
    assert [len(group.runs) for group in study.groups] == [1, 2]
    assert study.scenario_keys == ["partition.label_noise"]
