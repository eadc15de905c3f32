"""A part that the settings name, such as a loss term: one of ours, or a user's as MODULE.CLASS."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, get_type_hints

from fedquad_flwr.config.rules import check_value
from fedquad_flwr.errors import FedQuadError


def find_part(key: str, name: str, base: type, ours: Mapping[str, type]) -> type:
    """The class that the setting `key` names. Whatever it names, nothing is called."""
    module, _, attribute = name.rpartition(".")
    with _building(key, name):
        if not module and name not in ours:
            raise ValueError(f"it is none of {', '.join(ours)}, nor your own as MODULE.CLASS")
        kind = getattr(import_module(module), attribute) if module else ours[name]
        if not isinstance(kind, type) or base not in kind.__mro__:  # `base` may be a Protocol
            raise TypeError(f"it is not a subclass of {base.__module__}.{base.__name__}")
    return kind


def build_part(key: str, kind: type, settings: Mapping[str, Any]) -> Any:
    with _building(key, kind.__name__):
        return kind(**settings)


def check_part(key: str, kind: type, settings: Mapping[str, Any]) -> None:
    """Hold the settings under `key` to the annotations of the class's constructor."""
    try:
        hints = get_type_hints(kind.__init__, include_extras=True)  # type: ignore[misc]
    except NameError:  # an annotation names what is imported for type checkers alone
        return
    for name in filter(hints.__contains__, settings):
        check_value(f"{key}.{name}", hints[name], settings[name])
        # Rules cover our own parts' settings, which so need no more than PyTorch.
        if not kind.__module__.startswith("fedquad_flwr."):
            _check_type(f"{key}.{name}", hints[name], settings[name])


def _check_type(key: str, hint: Any, value: Any) -> None:
    """As JSON, in which a list stands for a tuple or a set, as it does in YAML."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    adapter = TypeAdapter(list[hint], config=ConfigDict(arbitrary_types_allowed=True))
    try:
        adapter.validate_json(json.dumps([value]), strict=True)
    except ValidationError as error:
        raise FedQuadError(f"{key}: {error.errors()[0]['msg']}, not {value!r}") from error
    if value != value:
        raise FedQuadError(f"{key} must be a number, not nan")


@contextmanager
def _building(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise FedQuadError(f"{key}: cannot build {name}: {error}") from error
