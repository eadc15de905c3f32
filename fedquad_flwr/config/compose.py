"""From override strings to a checked `Config`, through Hydra."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedquad_flwr.config.checks import check
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.errors import FedQuadError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout or a Flower bundle.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

PATHS = ("data.path", "data.images", "data.cache", "partition.path", "output", "resume")

ConfigStore.instance().store("schema", Config)
OmegaConf.register_new_resolver(
    "if_equal", lambda a, b, then, otherwise: then if a == b else otherwise, replace=True
)


def compose(overrides: list[str], relative: bool = False) -> Config:
    """Paths become absolute, from the working directory, unless `relative` is set."""
    with _one_line_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        cfg = _checked(hydra.compose("config", list(map(_quoted, overrides))))
    return cfg if relative else anchor_paths(cfg, Path.cwd())


def split_overrides(line: str) -> list[str]:
    """One string of overrides, split at the spaces outside quotes. Hydra reads the quotes."""
    return re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", line)


def command_line(argv: list[str]) -> list[Job]:
    """Run Hydra's own command line, and collect the jobs that it would launch."""
    found: list[tuple[DictConfig, list[str], bool]] = []

    @hydra.main(str(CONF), "config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        state = HydraConfig.get()
        found.append((composed, list(state.overrides.task), state.mode == RunMode.MULTIRUN))

    # Hydra insists on a folder for a sweep's own files.
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, HYDRA_FULL_ERROR="1", FEDQUAD_SCRATCH=scratch),
        patch.object(sys, "argv", ["fedquad train", *map(_quoted, argv)]),
        _one_line_errors(),
    ):
        collect()
        here = Path.cwd()
        return [Job(anchor_paths(_checked(cfg), here), given, swept) for cfg, given, swept in found]


def anchor_paths(cfg: Config, folder: Path | None) -> Config:
    """Make the paths absolute. With no folder to start from, a relative one is refused."""
    places = {"data.": cfg.data, "partition.": cfg.partition, "": cfg}
    for key in PATHS:
        name = key.rpartition(".")[2]
        owner = places[key.removesuffix(name)]
        if (value := getattr(owner, name)) is not None:
            path = Path(value).expanduser()
            if folder is None and not path.is_absolute():
                raise FedQuadError(
                    f"{key}={value} is relative, and Flower doesn't say where `flwr run` was "
                    "typed: give an absolute path, or add --stream"
                )
            setattr(owner, name, str(((folder or Path()) / path).resolve()))
    return cfg


def _quoted(override: str) -> str:
    """A path or heading is taken as typed, unless it has Hydra's quotes, lists or interpolation."""
    key, _, value = override.partition("=")
    is_text = key in PATHS or key.startswith("data.columns.")
    if is_text and re.search(r"[^\w/.-]", value, re.ASCII):
        return override if re.search(r"""^['"]|,|\$\{|\\""", value) else f'{key}="{value}"'
    return override


def _checked(composed: DictConfig) -> Config:
    cfg = cast(Config, OmegaConf.to_object(composed))
    if stray := sorted(_stray_keys(composed, cfg)):
        raise FedQuadError(f"there is no setting {stray[0]}")
    check(cfg)
    return cfg


def _stray_keys(composed: DictConfig, cfg: object, prefix: str = "") -> Iterator[str]:
    """Keys that `+key=value` added where nothing would read them."""
    for key in map(str, composed):
        if key not in getattr(cfg, "__dataclass_fields__", composed):
            yield prefix + key
        elif key != "method" and isinstance(composed[key], DictConfig):
            yield from _stray_keys(composed[key], getattr(cfg, key), f"{prefix}{key}.")


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise FedQuadError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = ", ".join(each for each in error.options if not each.startswith("_"))
        return f"{group} must be one of {options}, not {name!r}"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read the override {error.override!r}: write KEY=VALUE, and quote a value "
            "with special characters as \"KEY='VALUE'\""
        )
    if lines[0].startswith("Could not override") and "defaults list" not in lines[0]:
        return f"there is no setting {lines[0].split()[3].rstrip('.')}"
    if lines[0].startswith("Ambiguous value"):
        return f"{lines[0]}: add -m to sweep over the values"
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {lines[0]}"
    cause = str(error.__cause__ or "").partition("\n")[0]
    return ": ".join(filter(None, [lines[0], cause]))
