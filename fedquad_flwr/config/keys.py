"""Settings by their dotted keys, and which of them make a run what it is."""

import copy
from dataclasses import asdict, is_dataclass
from functools import reduce
from typing import Any

from fedquad_flwr.config.schema import Config, MethodKeys

# Where and how patiently a run is carried out. None of these changes what it is.
CIRCUMSTANCES = {
    *("output", "resume", "data.cache", "runtime.nodes", "runtime.ray_address"),
    *("tensorboard", "mlflow", "wandb"),
    *("faults.quorum", "faults.round_timeout", "faults.connect_timeout", "runtime.memory"),
}
# Where its inputs are. They may move, since a run knows them by their content.
LOCATIONS = {"data.path", "data.images", "partition.path", "model.weights"}
PATHS = (*sorted(LOCATIONS), "data.cache", "output", "resume", "model.init")
HARDWARE = {"runtime.threads", "runtime.device", "runtime.precision"}
# A run chooses these for itself where they are null or `auto`.
FILLED_IN = HARDWARE | {"clients", "eval.calibration_share"}


def flat(cfg: Config) -> dict[str, Any]:
    return dotted(asdict(cfg))


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        found |= dotted(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return found


def _annotations(section: Any) -> dict[str, Any]:
    hints = section.__annotations__
    return {key: _annotations(hint) if is_dataclass(hint) else hint for key, hint in hints.items()}


ANNOTATIONS = dotted(_annotations(Config) | {"method": _annotations(MethodKeys)})


def with_values(cfg: Config, values: dict[str, Any]) -> Config:
    """A copy with these settings, none of which is a method's."""
    cfg = copy.deepcopy(cfg)
    for key, value in values.items():
        *groups, name = key.split(".")
        setattr(reduce(getattr, groups, cfg), name, value)
    return cfg


def filled_in(asked: Config, settled: Config) -> list[str]:
    """The settings that a run chose for itself."""
    before, after = flat(asked), flat(settled)
    return sorted(key for key in FILLED_IN if before[key] != after[key])
