"""An attacker who looks for planted images learns no more than the epsilon allows."""

import pytest

from benchmarks.audit import FORMS, audit, lower_bound

RUN = ["privacy.epsilon=1", "runtime.device=cpu", *FORMS["fixed features, by image"].split()]


def test_the_bound_of_a_hundred_right_guesses():
    assert lower_bound(100, 100, 0.05) == pytest.approx(3.49, abs=0.01)  # 0.05 ** 0.01 = 0.9705
    assert lower_bound(50, 100, 0.05) == 0


def test_the_bound_stays_under_the_claim():
    claimed, found = audit(RUN, planted=300)
    assert found < claimed <= 1


def test_the_audit_fails_with_a_tenth_of_the_noise():
    claimed, found = audit(RUN, planted=300, noise_factor=0.1)
    assert found > claimed
