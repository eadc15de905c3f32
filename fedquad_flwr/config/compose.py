"""From override strings to a checked `Config`, through Hydra."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from fedquad_flwr.config.help import explain_settings
from fedquad_flwr.config.keys import PATHS, dotted, flat, with_values
from fedquad_flwr.config.private import BEST_METHOD, private_settings
from fedquad_flwr.config.schema import METHOD_KEYS, Config, Job
from fedquad_flwr.config.sweepers import (
    Multirun,
    Outcome,
    is_grid,
    parse,
    sets_a_value,
    taking_over_multiruns,
)
from fedquad_flwr.config.unused import refuse_unused, unused
from fedquad_flwr.errors import FedQuadError

log = logging.getLogger(__name__)

QUIETLY_UP_TO = 50  # runs, whose settings take about a second to check

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout or a Flower bundle.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

ConfigStore.instance().store("schema", Config)
OmegaConf.register_new_resolver(
    "if_equal", lambda a, b, then, otherwise: then if a == b else otherwise, replace=True
)


def _settings_help(_root_: DictConfig) -> str:
    """For the help's template in conf/config.yaml, in which `$` is special."""
    settings = OmegaConf.masked_copy(_root_, [each.name for each in fields(Config)])
    return explain_settings(cast(Any, OmegaConf.to_container(settings))).replace("$", "$$")


OmegaConf.register_new_resolver("settings_help", _settings_help, replace=True)


def compose(overrides: list[str], relative: bool = False) -> Config:
    """Paths become absolute, from the working directory, unless `relative` is set."""
    overrides = _with_method(list(map(_quoted, overrides)))
    with _one_line_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        composed = hydra.compose("config", overrides, return_hydra_config=True)
        with open_dict(composed):
            if composed.pop("hydra").sweeper.get("params"):
                raise FedQuadError("this experiment is a sweep, which only `fedquad train` runs")
        _refuse_hydras_own(overrides)
        [cfg] = _checked([composed], [overrides], typed_settings(overrides))
    return cfg if relative else anchor_paths(cfg, Path.cwd())


def split_overrides(line: str) -> list[str]:
    """One string of overrides, split at the spaces outside quotes. Hydra reads the quotes."""
    return re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", line)


def typed_settings(overrides: Iterable[str]) -> set[str]:
    """The dotted keys that overrides set, leaving out their choices of groups."""
    parsed = map(parse, filter(sets_a_value, map(_quoted, overrides)))
    return {key for each in parsed for key in dotted({each.key_or_group: each.value()})}


def typed_groups(overrides: Iterable[str]) -> set[str]:
    chosen = (each for each in map(_quoted, overrides) if not sets_a_value(each))
    return {parse(each).key_or_group for each in chosen if not parse(each).is_hydra_override()}


@dataclass
class Search:
    """A sweep whose sweeper, such as Optuna, chooses each batch by the scores of those before."""

    multirun: Multirun

    def run(self, folder: Path, score: Callable[[list[Job]], list[Outcome]]) -> None:
        """The sweeper's own files go into `folder`."""
        with _one_line_errors():
            self.multirun.search(folder, lambda batch: score(self._jobs(batch)))

    @property
    def output(self) -> str | None:
        return self.multirun.config.output

    def _jobs(self, batch: list[list[str]]) -> list[Job]:
        typed = self.multirun.arguments
        # Where the groups are searched too, a later batch may read what this one doesn't.
        fixed = all(sets_a_value(each) or each in typed for job in batch for each in job)
        return _swept_jobs(self.multirun, batch, typed if fixed else [])


def command_line(argv: list[str]) -> list[Job] | Search:
    """Run Hydra's own command line, and collect the jobs that it would launch."""
    argv, single = _with_method(list(map(_quoted, argv))), list[tuple[DictConfig, Any]]()

    @hydra.main(str(CONF), "config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        # It is checked later: Hydra would add a line of its own to an error raised here.
        single.append((composed, HydraConfig.get()))

    # A search leaves its sweeper's own results in hydra.sweep.dir.
    _refuse_hydras_own(each for each in argv if not each.startswith("hydra.sweep.dir="))
    with (
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        patch.object(sys, "argv", ["fedquad train", *argv]),
        taking_over_multiruns() as multiruns,
        _one_line_errors(),
    ):
        collect()
        if multiruns and not is_grid(multiruns[0].config.hydra.sweeper):
            return Search(multiruns[0])
        _refuse_hydras_own(argv)
        if multiruns:
            return _swept_jobs(multiruns[0], multiruns[0].grid(), multiruns[0].arguments)
        return [_single_job(*each) for each in single]


def anchor_paths(cfg: Config, folder: Path | None) -> Config:
    """Make the paths absolute. With no folder to start from, a relative one is refused."""
    values = flat(cfg)
    paths = {key: Path(values[key]).expanduser() for key in PATHS if values[key] is not None}
    for key, path in paths.items():
        if folder is None and not path.is_absolute():
            raise FedQuadError(
                f"{key}={values[key]} is relative, and Flower doesn't say where `flwr run` was "
                "typed: give an absolute path, or add --stream"
            )
    return with_values(cfg, {k: str(Path(folder or "", x).resolve()) for k, x in paths.items()})


def _with_method(overrides: list[str]) -> list[str]:
    """An epsilon that comes without a method gets the one that does best under it."""
    asked = dict(each.lstrip("+").partition("=")[::2] for each in overrides)
    is_chosen = any(re.match(r"(method|experiment|variant|resume)\b", key) for key in asked)
    if is_chosen or asked.get("privacy.epsilon", "null") == "null":
        return overrides
    place = next(at for at, each in enumerate(overrides) if "privacy.epsilon=" in each)
    return [*overrides[:place], BEST_METHOD, *overrides[place:]]


def _quoted(override: str) -> str:
    """A path or heading is taken as typed, unless it has Hydra's quotes, lists or interpolation."""
    key, _, value = override.partition("=")
    is_text = key in PATHS or key.startswith("data.columns.")
    if is_text and re.search(r"[^\w/.-]", value, re.ASCII):
        return override if re.search(r"""^['"]|,|\$\{|\\""", value) else f'{key}="{value}"'
    return override


def _refuse_hydras_own(overrides: Iterable[str]) -> None:
    for each in overrides:
        if found := re.match(r"\+*(hydra[./](run\.dir|sweep\.\w+|launcher))", each):
            raise FedQuadError(
                f"{found[1]} would have no effect: FedQuad launches the runs itself, in `output`"
            )


def _single_job(composed: DictConfig, state: Any) -> Job:
    """`state` is Hydra's own part of the configuration."""
    if state.sweeper.get("params") or not is_grid(state.sweeper):
        raise FedQuadError("the sweeper would have no effect: add -m")
    overrides = list(state.overrides.task)
    [cfg] = _checked([composed], [overrides], typed_settings(overrides))
    return Job(anchor_paths(cfg, Path.cwd()), overrides)


def _swept_jobs(multirun: Multirun, batch: list[list[str]], typed: list[str]) -> list[Job]:
    """`typed` leaves out what a named experiment sweeps."""
    if len(batch) > QUIETLY_UP_TO:
        log.info("checking the settings of %d runs", len(batch))
    keys = {each.partition("=")[0] for each in typed}
    settings = typed_settings(x for job in batch for x in job if x.partition("=")[0] in keys)
    configs = _checked(map(multirun.compose, batch), batch, settings)
    return [
        Job(anchor_paths(cfg, Path.cwd()), overrides, swept=True)
        for cfg, overrides in zip(configs, batch, strict=True)
    ]


def _checked(runs: Iterable[DictConfig], batch: list[list[str]], typed: set[str]) -> list[Config]:
    """`batch` has each run's overrides."""
    configs, idle = [], []
    for composed, overrides in zip(runs, batch, strict=True):
        cfg = cast(Config, OmegaConf.to_object(composed))
        if stray := sorted(_stray_keys(composed, cfg)):
            raise FedQuadError(f"there is no setting {stray[0]}")
        if cfg.privacy.epsilon is not None:
            cfg = with_values(cfg, private_settings(cfg, typed_settings(overrides)))
        cfg.check()
        if cfg.server.name == "average":  # a sweep's server.momentum is for its other servers
            cfg.server.momentum = 0.0
        configs.append(cfg)
        # A resumed run has the stored settings, to which what is typed is held instead.
        idle.append({} if cfg.resume else unused(cfg) | dict(_dangling(composed, typed)))
    refuse_unused(typed, idle)
    return configs


def _dangling(composed: DictConfig, typed: set[str]) -> Iterator[tuple[str, str]]:
    """Typed keys that only a file gives a meaning, where none does."""
    for key in typed:
        group, name, *_ = *key.split("."), ""
        if name == "name" and group in ("method", "server", "data"):
            value = composed[group].name
            if value in {path.stem for path in (CONF / group).iterdir()}:
                yield key, f"it is only a label, and {group}={value} makes the choice"
        elif group == "method" and name not in (*METHOD_KEYS, "parameters", "stages"):
            raw = repr(OmegaConf.to_container(composed, resolve=False))
            if not re.search(rf"\$\{{[^}}]*\.{re.escape(name)}\b", raw):
                yield key, f"no term of {composed.method.name} takes its value from it"


def _stray_keys(composed: DictConfig, cfg: Any, prefix: str = "") -> Iterator[str]:
    """Keys that `+key=value` added where nothing would read them."""
    for key in map(str, composed):
        if key not in cfg.__dataclass_fields__:
            yield prefix + key
        elif is_dataclass(getattr(cfg, key)):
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
