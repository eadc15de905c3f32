"""How a run divides its epsilon among its sums. That is settled before any image is read."""

from typing import Any, NamedTuple

from fedquad_flwr.privacy.accounting import Mechanism, Spending, least_noise, total


class Budget(NamedTuple):
    delta: float
    planned: dict[str, tuple[Mechanism, int]]  # by statistic: its noise, and how often it is sent

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Budget":
        delta, planned = stored
        return cls(delta, {name: (Mechanism(*how), n) for name, (how, n) in planned.items()})


def whole_noise(epsilon: float, delta: float) -> float:
    """That of a single sum that took all of the budget. A share of it gets this over its root."""
    return least_noise(lambda noise: Spending([Mechanism(noise)]), epsilon, delta)


def divide(
    epsilon: float,
    delta: float,
    shares: dict[str, tuple[float, int]],
    rounds: dict[str, int],
    rate: float,
) -> Budget:
    """The small sums get their `shares`, each so many times. The `rounds` get all that is left.

    `rate` is a unit's chance to be in a round, as far as that is secret.
    """
    whole = whole_noise(epsilon, delta)
    small = {name: (Mechanism(whole / share**0.5), n) for name, (share, n) in shares.items()}

    def planned(noise: float) -> dict[str, tuple[Mechanism, int]]:
        return small | {name: (Mechanism(noise, rate), n) for name, n in rounds.items()}

    noise = least_noise(lambda noise: total(planned(noise).values()), epsilon, delta)
    return Budget(delta, planned(noise))
