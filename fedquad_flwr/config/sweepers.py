"""Hydra's multirun, taken over at the point where it would launch jobs.

Hydra composes each job from the files twice, and runs them one by one. We compose once for each
choice of groups, and run the jobs side by side on one Ray.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from fedquad_flwr.config.schema import GROUPS, Config
from fedquad_flwr.errors import FedQuadError

MOST_RUNS = 1000
# Optuna's own defaults look for the lowest score, and give up at the first run that fails.
SEARCH_DEFAULTS = {"direction": "maximize", "max_failure_rate": 1.0}

Outcome = float | Exception


@cache
def parse(override: str) -> Override:
    return OverridesParser.create().parse_override(override)


def sets_a_value(override: str) -> bool:
    """As opposed to choosing an option of a group."""
    parsed = parse(override)
    key = parsed.key_or_group
    if parsed.package or key.partition(".")[0] not in {each.name for each in fields(Config)}:
        return False
    return key not in GROUPS or isinstance(parsed.value(), dict)


def is_grid(sweeper: DictConfig) -> bool:
    """Whether it is Hydra's own, which needs no scores."""
    return bool(sweeper._target_.endswith(".BasicSweeper"))


class Multirun:
    """It stands in for Hydra's sweeper, and only notes what that was asked to do."""

    arguments: list[str]  # the overrides as typed, without Hydra's own

    def __init__(self, hydra_context: HydraContext, config: DictConfig) -> None:
        self.context, self.config = hydra_context, config
        self._by_groups: dict[tuple[str, ...], DictConfig] = {}

    def sweep(self, arguments: list[str]) -> None:
        self.arguments = arguments
        HydraConfig.instance().set_config(self.config)  # for ${hydra:...} in users' files

    def grid(self) -> list[list[str]]:
        """Each job's overrides."""
        named = [f"{k}={v}" for k, v in (self.config.hydra.sweeper.params or {}).items()]
        parser = OverridesParser.create(self.context.config_loader)
        overrides = parser.parse_overrides([*named, *self.arguments])
        last = {each.get_key_element(): each for each in overrides}.values()
        axes = (each.sweep_string_iterator() for each in last if each.is_discrete_sweep())
        if math.prod(len(list(islice(axis, MOST_RUNS + 1))) for axis in axes) > MOST_RUNS:
            raise FedQuadError(
                f"a sweep has at most {MOST_RUNS:,} runs: run it in parts, with one `output`"
            )
        return BasicSweeper.split_arguments(list(last), None)[0]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        groups = tuple(each for each in overrides if not sets_a_value(each))
        if groups not in self._by_groups:
            base = self.context.config_loader.load_sweep_config(self.config, list(groups))
            with open_dict(base):
                del base["hydra"]
            self._by_groups[groups] = base
        composed = copy.deepcopy(self._by_groups[groups])
        values = [parse(each) for each in overrides if each not in groups]
        ConfigLoaderImpl._apply_overrides_to_config(values, composed)
        return composed

    def search(self, folder: Path, score: Callable[[list[list[str]]], list[Outcome]]) -> None:
        """Run the sweeper that was chosen. `score` carries out each batch of jobs."""
        hydra = self.config.hydra
        OmegaConf.set_readonly(hydra, False)  # as `HydraConfig` left it
        typed = {parse(each).key_or_group for each in hydra.overrides.hydra}
        for key, value in SEARCH_DEFAULTS.items():
            if key in hydra.sweeper and f"hydra.sweeper.{key}" not in typed:
                hydra.sweeper[key] = value
        if "hydra.sweep.dir" not in typed:
            hydra.sweep.dir = str(folder).replace("${", r"\${")
        with patch.object(Plugins, "instantiate_launcher", lambda *_, **__: _Launcher(score)):
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=self.context, task_function=_never_called, config=self.config
            )
        sweeper.sweep(self.arguments)


@contextmanager
def taking_over_multiruns() -> Iterator[list[Multirun]]:
    """Gives a list, which gets the multirun that Hydra's command line starts meanwhile."""
    found: list[Multirun] = []

    def stand_in(_: Plugins, hydra_context: HydraContext, config: DictConfig, **__: Any) -> Any:
        found.append(Multirun(hydra_context, config))
        return found[-1]

    with patch.object(Plugins, "instantiate_sweeper", stand_in):
        yield found


class _Launcher:
    def __init__(self, score: Callable[[list[list[str]]], list[Outcome]]) -> None:
        self.score = score

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        batch = [list(each) for each in job_overrides]
        return list(map(_returned, batch, self.score(batch)))


def _returned(overrides: list[str], outcome: Outcome) -> JobReturn:
    status = JobStatus.FAILED if isinstance(outcome, Exception) else JobStatus.COMPLETED
    job = JobReturn(overrides=overrides, status=status)
    job.return_value = outcome
    return job


def _never_called(cfg: DictConfig) -> None:
    raise FedQuadError("this sweeper runs jobs without Hydra's launcher, which FedQuad needs")
