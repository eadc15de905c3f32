"""Epsilons against a published value, a closed form and a second library; and the noise itself."""

import math

import numpy as np
import pytest
from prv_accountant import GaussianMechanism, PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import stats
from scipy.optimize import brentq

from fedquad_flwr.federation.private.budget import divide
from fedquad_flwr.privacy import gaussian
from fedquad_flwr.privacy.accounting import Mechanism, Spending, default_delta, epsilon_of


def by_microsofts_accountant(sums, delta):
    """Its lower and upper bound."""
    kinds = [
        GaussianMechanism(noise) if rate == 1 else PoissonSubsampledGaussianMechanism(rate, noise)
        for noise, rate, _ in sums
    ]
    counts = [count for *_, count in sums]
    accountant = PRVAccountant(kinds, 0.01, delta / 1000, max_self_compositions=counts)
    low, _, high = accountant.compute_epsilon(delta, counts)
    return low, high


def test_the_published_vector():
    spending = Spending({Mechanism(9.3, 4096 / 50000): 875})
    assert epsilon_of(spending, 1e-5) == pytest.approx(0.98, abs=0.02)


@pytest.mark.parametrize("noise", [0.5, 1.39, 3.73, 40])
def test_a_gaussian_against_the_closed_form_of_balle_and_wang(noise):
    def delta(epsilon):
        near, far = (stats.norm.cdf(s / (2 * noise) - epsilon * noise) for s in (1, -1))
        return near - math.exp(epsilon) * far

    exact = brentq(lambda epsilon: delta(epsilon) - 1e-5, 0, 50)
    in_four_parts = Spending({Mechanism(2 * noise): 4})
    assert exact <= epsilon_of(in_four_parts, 1e-5) <= 1.005 * exact


@pytest.mark.parametrize(
    ("epsilon", "shares", "rounds", "rate"),
    [
        (1, {"mean": (0.02, 1), "products": (0.03, 2)}, {"head_gradient": 40}, 1),
        (3, {"count": (0.01, 1), "confidence": (0.03, 1)}, {"gradient": 200}, 0.01),
        (8, {"centres": (0.1, 1)}, {"lengths": 1, "update": 20}, 0.05),
    ],
)
def test_a_budget_is_used_up_by_a_second_library_too(epsilon, shares, rounds, rate):
    planned = divide(epsilon, 1e-5, shares, rounds, rate).planned
    low, high = by_microsofts_accountant([(*how, n) for how, n in planned.values()], 1e-5)
    assert low <= epsilon <= high + 0.005 * epsilon


@pytest.mark.parametrize(
    ("units", "delta"), [(4, 1e-5), (50_000, 1e-5), (100_000, 1e-6), (5_000_000, 1e-7)]
)
def test_the_default_delta_is_below_one_over_the_units(units, delta):
    assert default_delta(units) == delta


@pytest.mark.parametrize("blocks", [3, gaussian.BLOCKS])  # few blocks leave much to the rejection
def test_the_noise_has_the_discrete_gaussians_chances(blocks, monkeypatch):
    monkeypatch.setattr(gaussian, "BLOCKS", blocks)
    drawn, values = gaussian.discrete_gaussian(2.5, 400_000), np.arange(-9, 10)
    counts, chances = (drawn[:, None] == values).sum(0), np.exp(-(values**2) / (2 * 2.5**2))
    assert stats.chisquare(counts, chances / chances.sum() * counts.sum()).pvalue > 1e-6


def test_noise_of_the_real_size_is_gaussian_and_leaves_no_gaps():
    drawn = gaussian.with_noise(np.zeros(400_000, np.int64), 3.0)
    assert drawn.dtype == np.int64
    assert stats.kstest(drawn / (3.0 * gaussian.GRID), "norm").pvalue > 1e-6
    assert stats.chisquare(np.bincount(drawn % 1024)).pvalue > 1e-6


def test_a_poisson_sample_varies_in_size_and_ignores_seeds():
    sizes = []
    for _ in range(2000):
        np.random.seed(0)
        sizes.append(gaussian.poisson_sample(1000, 0.1).sum())
    assert np.mean(sizes) == pytest.approx(100, abs=1.5)
    assert np.var(sizes) == pytest.approx(90, rel=0.2)
