"""Intervals and paired tests over seeds, by Student's t."""

import math
from collections.abc import Sequence

from scipy.special import stdtr, stdtrit

from fedquad_flwr.report.study import Stat

FEWEST_PAIRS = 3  # two differences may lie close together by sheer luck
ROUNDING = 1e-9  # a spread below this is none


def interval_of_mean(stat: Stat) -> tuple[float, float] | None:
    """The 95% interval. One seed has none."""
    if stat.sd is None:
        return None
    reach = float(stdtrit(stat.seeds - 1, 0.975)) * stat.sd / math.sqrt(stat.seeds)
    return stat.mean - reach, stat.mean + reach


def paired_p(differences: Stat) -> float | None:
    """Two-sided. None for too few pairs, or for a difference that is the same in all of them."""
    if differences.seeds < FEWEST_PAIRS or differences.sd is None:
        return None
    if differences.sd < ROUNDING:
        return 1.0 if abs(differences.mean) < ROUNDING else None
    t = differences.mean / differences.sd * math.sqrt(differences.seeds)
    return 2 * float(stdtr(differences.seeds - 1, -abs(t)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Raised so that 0.05 bounds the chance of any false finding among them all."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        adjusted[place] = min(highest, 1.0)
    return adjusted
