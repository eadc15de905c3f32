"""A class's only image at a site leaves no trace in a sum, unless the site's own file lets it."""

import numpy as np
import pytest
import torch

from benchmarks.single_image import CANDIDATES, CASES, deal, one_round, set_up, summarise, trial


@pytest.fixture(scope="module")
def usual():
    return set_up()


@pytest.fixture(scope="module")
def brief():
    return set_up(["local.epochs=1"])


@pytest.mark.parametrize(
    ("name", "leaves_a_trace"),
    [("alone", False), ("one-other-4", False), ("one-other-30", False), ("covered-5-4", True)],
)
def test_another_image_in_its_place_gives_the_same_sum(brief, name, leaves_a_trace):
    """The image is turned over, since the pixels' pooled mean and variance do count it."""
    cfg, digits = brief
    dealt = deal(digits, CASES[name], seed=0)
    first = one_round(cfg, dealt, None).after["server"]
    dealt.sites[0].pixels[-1] = np.flipud(dealt.candidates[0])
    second = one_round(cfg, dealt, None).after["server"]
    assert all(torch.equal(first[kind], second[kind]) for kind in first) != leaves_a_trace


def test_without_the_protection_both_observers_find_it(usual):
    found = [trial(*usual, CASES["lowered-alone"], seed) for seed in range(3)]
    for observer in ("server", "site"):
        assert np.median([each[observer, "whitened"] for each in found]) < CANDIDATES / 10


def test_ranks_by_chance_are_reported_as_chance():
    # Clopper and Pearson's interval for 1 in 100, and 1.984 * 0.293 / 10.
    assert summarise(range(CANDIDATES)) == ["1% (0% to 5%)", "0.50 ± 0.06"]
