"""From a method's settings to its terms."""

from importlib import import_module
from typing import Any

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.methods.term import Term


def build_terms(method: dict[str, Any]) -> list[Term]:
    return [_build(name, **settings) for name, settings in method["terms"].items()]


def _build(key: str, /, type: str, **settings: Any) -> Term:
    """Only a subclass of Term is ever called, whatever a stored configuration names."""
    module, _, name = type.rpartition(".")
    try:
        kind = getattr(import_module(module or "fedquad_flwr.methods"), name)
        if not issubclass(kind, Term):
            raise TypeError("it is not a subclass of fedquad_flwr.methods.Term")
        return kind(**settings)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise FedQuadError(f"method.terms.{key}: cannot build {type}: {error}") from error
