"""Runs grouped by their settings, and statistics over their seeds."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.report.context import context
from fedquad_flwr.report.runs import Run, lookup, read_run
from fedquad_flwr.report.settings import (
    Settings,
    aligned_settings,
    differing_keys,
    is_scenario,
    label,
    order,
    values_of,
)

PROTOCOLS = {"head": "head", "knn": "kNN", "probe": "linear probe"}
GEOMETRY = {
    "separation": "inter/intra ratio",
    "intra": "intra-class distance",
    "inter": "inter-class distance",
    "effective_rank": "effective rank",
    "centre_shift": "shift of class centres",
}


@dataclass(frozen=True)
class Stat:
    mean: float
    sd: float | None  # the sample's; one seed has none
    seeds: int
    interval: tuple[float, float] | None = None  # of an accuracy: what its test images allow

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Stat | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        mean = math.fsum(known) / len(known)
        squares = math.fsum((value - mean) ** 2 for value in known)
        sd = math.sqrt(squares / (len(known) - 1)) if len(known) > 1 else None
        return cls(mean, sd, len(known))

    def text(self, digits: int = 2) -> str:
        spread = "" if self.sd is None else f" ± {self.sd:.{digits}f}"
        return f"{self.mean:.{digits}f}{spread} (n={self.seeds})"


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ in their seed alone."""

    settings: Settings
    runs: list[Run]

    @property
    def sites(self) -> list[str]:
        return list({site: None for run in self.runs for site in run.summary.get("sites") or ()})

    @property
    def privacy(self) -> dict[str, Any] | None:
        """The summary's `privacy`, of the run that spent the most."""
        spent = [run.summary["privacy"] for run in self.runs if run.summary.get("privacy")]
        return max(spent, key=lambda each: each["epsilon"], default=None)

    def stat(self, *path: str | int) -> Stat | None:
        return Stat.of(lookup(run.summary, *path) for run in self.runs)

    def cell(self, *path: str | int, digits: int = 2) -> str:
        stat = self.stat(*path)
        return stat.text(digits) if stat else absence(self.runs[0], path)

    def curve(self, *path: str) -> dict[int, Stat]:
        """By round. Round 0 is the untrained network, where there is a curve to lead into."""
        values: dict[int, list[float]] = {}
        for run in self.runs:
            for line in run.metrics:
                if (value := lookup(line, *path)) is not None:
                    values.setdefault(line["round"], []).append(value)
        curve = {round_: Stat.of(values[round_]) for round_ in sorted(values)}
        start = {0: self.stat("untrained", *path)} if len(curve) > 1 else {}
        return {round_: stat for round_, stat in (start | curve).items() if stat}


def absence(run: Run, path: Sequence[str | int]) -> str:
    """What stands in place of a score that a run doesn't have."""
    if any(key in PROTOCOLS and not run.asked_for(str(key)) for key in path):
        return "not computed"
    return "not available" if run.deployed and "head" not in path else "none"


def shared(groups: Iterable[Group], besides: Collection[str] = ()) -> str:
    """The settings that the groups have in common, in words."""
    common = context([group.settings for group in groups], besides)
    return label(common, common)


def untrained(groups: Iterable[Group], *path: str) -> Stat | None:
    """The untrained score of groups that share a network. Each seed counts only once."""
    by_seed = {
        run.seed: value
        for group in groups
        for run in group.runs
        if (value := lookup(run.summary, "untrained", *path)) is not None
    }
    return Stat.of(by_seed.values())


def arrange(groups: Iterable[Group], keys: Sequence[str]) -> list[list[Group]]:
    """The groups gathered by their values of `keys`, in the order of those."""
    gathered: dict[tuple[object, ...], list[Group]] = {}
    for group in sorted(groups, key=lambda group: order(group.settings, keys)):
        gathered.setdefault(values_of(group.settings, keys), []).append(group)
    return list(gathered.values())


class Study:
    """The finished runs among `folders`. The others are in `left_out`, each with its reason."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.left_out: dict[Path, str] = {}
        groups: dict[frozenset[tuple[str, object]], Group] = {}
        runs = list(self._finished(folders))
        for run, settings in zip(runs, aligned_settings(runs), strict=True):
            identity = frozenset(item for item in settings.items() if item[1] is not None)
            group = groups.setdefault(identity, Group(settings, []))
            if twin := next((each for each in group.runs if each.seed == run.seed), None):
                self.left_out[run.folder] = f"repeats the settings and seed of {twin.folder.name}"
            else:
                group.runs.append(run)
                group.runs.sort(key=lambda each: each.seed)
        self.left_out = dict(sorted(self.left_out.items()))
        self.swept, self.following = differing_keys([group.settings for group in groups.values()])
        self.groups = sorted(groups.values(), key=lambda group: order(group.settings, self.swept))
        self.runs = [run for group in self.groups for run in group.runs]
        self.scenario_keys = [key for key in self.swept if is_scenario(key)]
        others = [key for key in self.swept if not is_scenario(key) and key != "method.name"]
        self.approach_keys = ["method.name", *others]

    def approach(self, group: Group) -> str:
        """The name of a table's row, and of a figure's line."""
        return label(group.settings, self.approach_keys)

    def scenario(self, group: Group) -> str:
        """The name of a table's column, and of a figure's panel."""
        return label(group.settings, self.scenario_keys) or group.settings["data.name"]

    def name(self, group: Group) -> str:
        return label(group.settings, self.approach_keys + self.scenario_keys)

    def _finished(self, folders: Iterable[Path]) -> Iterable[Run]:
        for folder in folders:
            try:
                run = read_run(folder)
            except FedQuadError as error:
                self.left_out[folder] = str(error)
                continue
            if run.problem:
                self.left_out[folder] = run.problem
            else:
                yield run
