"""What a setting's value may be. A term puts these in its annotations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedquad_flwr.errors import FedQuadError


@dataclass(frozen=True)
class Rule:
    wording: str  # completes "... must be"
    allows: Callable[[Any], bool]

    def check(self, key: str, value: Any) -> None:
        if not self.allows(value):
            raise FedQuadError(f"{key} must be {self.wording}, not {value!r}")


def one_of(*choices: str) -> Rule:
    return Rule("one of " + ", ".join(choices), choices.__contains__)


def number(wording: str, allows: Callable[[float], bool]) -> Rule:
    return Rule(wording, lambda value: type(value) in (int, float) and allows(value))


def between(low: float, high: float) -> Rule:
    return number(f"from {low} to {high:,}", lambda x: low <= x <= high)


POSITIVE = number("a number above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = number("a number, 0 or more", lambda x: 0 <= x < math.inf)
