"""From a method's settings to its terms."""

import json
from importlib import import_module
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fedquad_flwr.config.rules import Rule
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.methods.term import Term


def build_terms(method: dict[str, Any]) -> list[Term]:
    return [_build(name, **settings) for name, settings in method["terms"].items()]


def check_terms(method: dict[str, Any]) -> None:
    """Hold each term's settings to the annotations of its class."""
    for (key, settings), term in zip(method["terms"].items(), build_terms(method), strict=True):
        try:
            hints = get_type_hints(type(term).__init__, include_extras=True)
        except NameError:  # an annotation names what is imported for type checkers alone
            continue
        for name in filter(hints.__contains__, settings):
            where, hint, value = f"method.terms.{key}.{name}", hints[name], settings[name]
            for rule in _rules(hint):
                rule.check(where, value)
            # Rules cover our own terms' settings, which so need no more than PyTorch.
            if not type(term).__module__.startswith("fedquad_flwr."):
                _check_type(where, hint, value)


def _rules(hint: Any) -> list[Rule]:
    if get_origin(hint) is Literal:
        choices = get_args(hint)
        return [Rule("one of " + ", ".join(map(str, choices)), choices.__contains__)]
    return [each for each in getattr(hint, "__metadata__", ()) if isinstance(each, Rule)]


def _check_type(where: str, hint: Any, value: Any) -> None:
    """As JSON, in which a list stands for a tuple or a set, as it does in YAML."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    adapter = TypeAdapter(list[hint], config=ConfigDict(arbitrary_types_allowed=True))
    try:
        adapter.validate_json(json.dumps([value]), strict=True)
    except ValidationError as error:
        raise FedQuadError(f"{where}: {error.errors()[0]['msg']}, not {value!r}") from error
    if value != value:
        raise FedQuadError(f"{where} must be a number, not nan")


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
