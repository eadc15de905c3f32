"""What a setting's value may be. The schema and the terms put these in their annotations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args, get_origin

from fedquad_flwr.errors import FedQuadError


@dataclass(frozen=True)
class Rule:
    wording: str  # completes "... must be"
    allows: Callable[[Any], bool]

    def check(self, key: str, value: Any) -> None:
        if not self.allows(value):
            raise FedQuadError(f"{key} must be {self.wording}, not {value!r}")


class OnlyFor:
    """Marks a setting that only these options of its group read."""

    def __init__(self, *options: str) -> None:
        self.options = options


def one_of(*choices: object) -> Rule:
    return Rule("one of " + ", ".join(map(str, choices)), choices.__contains__)


def number(wording: str, allows: Callable[[Any], bool]) -> Rule:
    return Rule(wording, lambda x: isinstance(x, Real) and type(x) is not bool and allows(x))


def between(low: float, high: float) -> Rule:
    return number(f"from {low} to {high:,}", lambda x: low <= x <= high)


POSITIVE = number("a number above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = number("a number, 0 or more", lambda x: 0 <= x < math.inf)
SHARE = number("above 0 and at most 1", lambda x: 0 < x <= 1)
BELOW_ONE = number("at least 0 and below 1", lambda x: 0 <= x < 1)


def notes(hint: Any, kind: type) -> list[Any]:
    """What an annotation holds of this kind. A `Literal` counts as a rule."""
    if get_origin(hint) is Literal and kind is Rule:
        return [one_of(*get_args(hint))]
    return [each for each in getattr(hint, "__metadata__", ()) if isinstance(each, kind)]


def check_value(key: str, hint: Any, value: Any) -> None:
    for rule in notes(hint, Rule):
        rule.check(key, value)
