import numpy as np
import pytest

from fedquad_flwr.data.splits.holdout import hold_out


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_whole_and_classes_get_their_share(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(200, size=600)
    labels, fraction = groups % rng.integers(1, 6), rng.uniform(0.1, 0.6)
    held = hold_out(labels, groups, fraction, rng)
    assert not set(groups[held]) & set(groups[~held])
    for label in set(labels):
        own = labels == label
        assert abs(held[own].sum() - fraction * own.sum()) <= np.bincount(groups).max() / 2


def test_a_rare_class_inside_mixed_groups_is_on_both_sides():
    groups = np.arange(300) // 3
    labels = np.isin(np.arange(300), [0, 30, 60, 90, 120]).astype(int)
    for seed in range(20):
        held = hold_out(labels, groups, 0.2, np.random.default_rng(seed))
        assert (held.sum(), labels[held].sum()) == (60, 1)


def test_small_classes_keep_a_training_image():
    labels = np.array([0, 1, 1, 2, 2, 2])
    for fraction, expected in ((0.9, [0, 1, 2]), (0.01, [0, 1, 1]), (0, [0, 0, 0])):
        held = hold_out(labels, None, fraction, np.random.default_rng(0))
        assert np.bincount(labels[held], minlength=3).tolist() == expected


def test_every_image_is_as_likely():
    rng = np.random.default_rng(0)
    shares = np.mean([hold_out(np.arange(10) % 2, None, 0.2, rng) for _ in range(1000)], 0)
    assert np.abs(shares - 0.2).max() < 0.05
