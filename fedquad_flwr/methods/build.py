"""From a method's settings to its terms."""

from typing import Any

from fedquad_flwr import methods
from fedquad_flwr.config.parts import build_part, check_part, find_part
from fedquad_flwr.methods.term import Term
from fedquad_flwr.models.global_generator import IN_USE

_OURS = {name: x for name, x in vars(methods).items() if Term in getattr(x, "__mro__", ())[1:]}


def build_terms(method: dict[str, Any]) -> list[Term]:
    with IN_USE:  # a user's term may draw, while another run of a sweep makes its network
        return [_build(f"method.terms.{name}", **term) for name, term in method["terms"].items()]


def check_terms(method: dict[str, Any]) -> None:
    """Hold each term's settings to the annotations of its class."""
    for (name, settings), term in zip(method["terms"].items(), build_terms(method), strict=True):
        check_part(f"method.terms.{name}", type(term), settings)


def _build(key: str, /, type: str, **settings: Any) -> Term:
    return build_part(key, find_part(key, type, Term, _OURS), settings)
