import numpy as np
import pytest
from scipy.stats import binomtest, multinomial

from fedquad_flwr.evaluation.intervals import paired_interval, wilson_interval


def scipys(right, images):
    return 100 * np.array(binomtest(right, images).proportion_ci(method="wilson"))


def test_the_interval_is_scipys_for_any_counts():
    rng = np.random.default_rng(0)
    for images in (1, 2, *rng.integers(3, 500, 8).tolist()):
        for right in (0, int(rng.integers(images)), images):
            ours = wilson_interval(100 * right / images, images)
            assert ours == pytest.approx(scipys(right, images), abs=1e-9)


@pytest.mark.parametrize("images", [15, 60])
@pytest.mark.parametrize(("first", "second"), [(0.02, 0.02), (0.2, 0.01), (0.3, 0.2), (0.05, 0.5)])
def test_the_paired_interval_covers_the_true_gain(images, first, second):
    """Summed over every outcome, so exactly."""
    outcomes = [(a, b, images - a - b) for a in range(images + 1) for b in range(images + 1 - a)]
    chances = multinomial.pmf(outcomes, images, [first, second, 1 - first - second])
    low, high = np.array([paired_interval(a, b, images) for a, b, _ in outcomes]).T
    gain = 100 * (first - second)
    assert chances[(low <= gain) & (gain <= high)].sum() > 0.93


def test_the_paired_interval_is_the_one_worked_by_hand():
    """8 and 2 of 98 become 9 and 3 of 100: 6 points, with a deviation of sqrt(0.1164 / 100)."""
    assert paired_interval(8, 2, 98) == pytest.approx((6 - 6.687, 6 + 6.687), abs=1e-3)
