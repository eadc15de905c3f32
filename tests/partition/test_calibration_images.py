"""Which images a run holds out to calibrate on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedquad_flwr.config.schema import Config, DataConfig, EvalConfig, PartitionConfig
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.splits.calibration_images import Holder
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.data.splits.partition_file import SavedSplit, save_split

OWN = Config(data=DataConfig("custom"))


def labelled(labels, groups=None, val=0):
    def images(labels, groups=None):
        return Images(np.zeros((len(labels), 1, 1, 1), np.uint8), labels, groups=groups)

    classes = tuple(map(str, range(labels.max() + 1)))
    given = images(labels[:val]) if val else None
    return Dataset(Path(), classes, (), images(labels, groups), images(labels), np.ones(3), given)


@pytest.mark.parametrize(
    ("cfg", "images", "val", "held"),
    [
        (OWN, 400, 0, 40),
        (OWN, 400, 20, 0),
        (OWN, 400, 16, 40),  # too small a validation split
        (replace(OWN, eval=EvalConfig(validation=0.25)), 400, 0, 100),
        (replace(OWN, clients=50, participation=0.1, rounds=3), 400, 0, 0),
        (replace(OWN, clients=50, participation=0.1, rounds=90), 400, 0, 40),
        (OWN, 160, 0, 0),  # a tenth would be too few
        (OWN, 4, 0, 0),
        (Config(), 400, 0, 0),  # published
        (Config(eval=EvalConfig(calibration_share=0.2)), 400, 0, 80),
        (replace(OWN, eval=EvalConfig(calibrate=False)), 400, 0, 0),
    ],
)
def test_a_tenth_is_held_out_only_if_nothing_else_will_do(cfg, images, val, held):
    assert len(split_clients(cfg, labelled(np.arange(images) % 4, val=val)).validation) == held


@pytest.mark.parametrize("seed", range(30))
def test_what_is_held_out_cuts_no_group_and_starves_no_class(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(8, 400, p=rng.dirichlet(np.full(8, 0.4)))
    groups, least = rng.integers(rng.choice([3, 60, 2000]), size=400), rng.choice([0, 5, 20])
    held = np.zeros(400, bool)
    held[Holder.of_all(labelled(labels, groups), least).spare(0.1, seed)] = True
    assert not set(groups[held]) & set(groups[~held])
    assert not 0 < held.sum() < least
    for each in set(labels[held]):
        assert (labels[~held] == each).sum() >= max(least, 0.8 * (labels == each).sum())


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_saved_split_keeps_its_owners_with_or_without_a_tenth(tmp_path, calibrate):
    dataset, path = labelled(np.arange(400) % 4), tmp_path / "split.npz"
    made = split_clients(replace(OWN, eval=EvalConfig(calibrate=calibrate)), dataset)
    save_split(path, SavedSplit(made.owners, 10, 0.0, False, rules=2), dataset)
    cfg = replace(OWN, partition=PartitionConfig("saved", path=str(path)), seed=1)
    assert len(made.validation) == 40 * calibrate
    assert split_clients(cfg, dataset).owners.tolist() == made.owners.tolist()
