import numpy as np
import pytest
from scipy.stats import binomtest

from fedquad_flwr.evaluation.intervals import wilson_interval


def scipys(right, images):
    return 100 * np.array(binomtest(right, images).proportion_ci(method="wilson"))


def test_the_interval_is_scipys_for_any_counts():
    rng = np.random.default_rng(0)
    for images in (1, 2, *rng.integers(3, 500, 8).tolist()):
        for right in (0, int(rng.integers(images)), images):
            ours = wilson_interval(100 * right / images, images)
            assert ours == pytest.approx(scipys(right, images), abs=1e-9)
