"""Between noise and epsilon, by Opacus's accountant of privacy loss distributions."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

PRECISION = 0.002  # about the share by which an epsilon is overstated, for up to 100 steps


class Mechanism(NamedTuple):
    """Gaussian noise on a sum over a Poisson sample of the units."""

    noise: float  # its standard deviation, over the most that one unit can move the sum
    rate: float = 1.0  # each unit's chance to be in the sum


Spending = Counter[Mechanism]  # how often each is used


def default_delta(units: int) -> float:
    """A power of ten under 1 / units, which publishing one unit outright would meet."""
    return float(f"1e-{max(5, len(str(units)))}")


def epsilon_of(spending: Spending, delta: float) -> float:
    """An upper bound."""
    history = [(*each, count) for each, count in sorted(spending.items()) if each.rate < 1]
    # Gaussian mechanisms without sampling compose exactly into one.
    if whole := math.fsum(n / each.noise**2 for each, n in spending.items() if each.rate == 1):
        history.append((whole**-0.5, 1.0, 1))
    return _epsilon(tuple(history), delta) if history else 0.0


def least_noise(spending: Callable[[float], Spending], epsilon: float, delta: float) -> float:
    """The noise at which `spending(noise)` comes to just under `epsilon`."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        return math.log(max(epsilon_of(spending(math.exp(log_noise)), delta), 1e-9) / epsilon)

    # From above, since the accountant is slow where epsilon is very large.
    high = math.log(5 * math.sqrt(sum(m.rate**2 * n for m, n in spending(1).items())) / epsilon + 1)
    while excess(high) > 0:
        high += 1
    while excess(low := high - 0.4) < 0:
        high = low
    noise = float(f"{math.exp(brentq(excess, low, high, xtol=2e-4)):.4g}")
    while epsilon_of(spending(noise), delta) > epsilon:
        noise *= 1.0005
    return noise


def total(parts: Iterable[tuple[Mechanism, int]]) -> Spending:
    found = Spending()
    for mechanism, count in parts:
        found[mechanism] += count
    return found


@lru_cache(1024)
def _epsilon(history: tuple[tuple[float, float, int], ...], delta: float) -> float:
    from opacus.accountants import PRVAccountant, RDPAccountant

    rough, exact = RDPAccountant(), PRVAccountant()
    rough.history = exact.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of log(0) at a rate of 1, and of the rough bound's orders
        if (bound := rough.get_epsilon(delta)) > 500:  # past which the exact one overflows
            return float(bound)
        # Its time grows with the steps and with the precision.
        error = PRECISION * max(1, sum(count for *_, count in history) / 100) ** 0.5 * bound / 1.2
        return float(min(bound, exact.get_epsilon(delta, eps_error=min(error, bound / 50))))
