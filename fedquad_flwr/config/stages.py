"""The stages of a client's training. A method that lists none has one, which trains everything."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from fedquad_flwr.config.rules import Rule, check_value
from fedquad_flwr.errors import FedQuadError

MOST_STAGES = 8

_NAMES = Rule("a list of names", lambda x: type(x) is list and set(map(type, x)) == {str})
_EPOCHS = Rule("a whole number from 1 to 100,000", lambda x: type(x) is int and 1 <= x <= 100_000)


@dataclass(frozen=True)
class Stage:
    """An entry of `method.stages`. Layers are named as in `method.parameters`."""

    name: str = ""
    # `personal` is a model that the client keeps to itself. `final` is that model too, but is
    # trained once, after the last round.
    model: Literal["shared", "personal", "final"] = "shared"
    epochs: Annotated[int | None, _EPOCHS] = None  # local.epochs
    terms: Annotated[list[str] | None, _NAMES] = None  # all of the method's
    only: Annotated[list[str] | None, _NAMES] = None  # the layers that it trains
    fixed: Annotated[list[str] | None, _NAMES] = None  # and those that it leaves as they are


def stages_of(method: dict[str, Any]) -> list[Stage]:
    return [Stage(name, **each) for name, each in method.get("stages", {"": {}}).items()]


def check_stages(method: dict[str, Any]) -> None:
    given = method.get("stages", {"": {}})
    if not isinstance(given, dict) or not all(isinstance(each, dict) for each in given.values()):
        raise FedQuadError("method.stages must give each stage a name and its settings")
    hints = {each.name: each.type for each in fields(Stage)[1:]}
    for name, settings in given.items():
        for key, value in settings.items():
            if key not in hints:
                raise FedQuadError(f"method.stages.{name} takes {', '.join(hints)}, not {key}")
            check_value(f"method.stages.{name}.{key}", hints[key], value)
        if unknown := set(settings.get("terms", ())) - method["terms"].keys():
            raise FedQuadError(f"method.stages.{name}.terms: the method has no term {min(unknown)}")
    stages = stages_of(method)
    if len(stages) > MOST_STAGES or all(stage.model != "shared" for stage in stages):
        raise FedQuadError(f"method.stages must be at most {MOST_STAGES}, with a shared one")
    for term in method["terms"]:
        if all(stage.terms and term not in stage.terms for stage in stages):
            raise FedQuadError(f"method.terms.{term} would have no effect: no stage lists it")
