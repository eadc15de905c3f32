"""Our accuracies beside the paper's, where a run has the paper's settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from fedquad_flwr.report.settings import HEADLINE, Settings, label
from fedquad_flwr.report.study import PROTOCOLS, Group, Study, shared
from fedquad_flwr.report.table import Table

PAPER = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.CSafeLoader)
STATED: Settings = PAPER["stated"]


@dataclass(frozen=True, eq=False)
class Cell:
    table: int
    settings: Settings
    published: str

    def matches(self, group: Group) -> bool:
        ours = group.settings
        return (
            all(ours.get(key) == value for key, value in (self.settings | STATED).items())
            and ours.get("method.mining") in (None, "random")
            and ours.get("data.size") in (None, PAPER["sizes"][ours["data.name"]])
            and ours.get("data.channels") in (None, 3)
        )


def cells() -> Iterator[Cell]:
    for part in PAPER["tables"]:
        for method, figures in part["rows"].items():
            for column, figure in zip(part["columns"], figures, strict=True):
                settings = {"method.name": method, "rounds": 20} | part["settings"] | column
                settings = (PAPER["federated"] if settings["clients"] > 1 else {}) | settings
                settings = (PAPER["fedquad"] if method.startswith("fedquad") else {}) | settings
                text = figure if isinstance(figure, str) else f"{figure:.2f}"
                yield Cell(part["table"], settings, text)


def paper_tables(study: Study, whole: bool) -> Iterator[Table]:
    """A table for each of the paper's that a run falls in; `whole` adds the cells not run."""
    ours = {cell: [group for group in study.groups if cell.matches(group)] for cell in cells()}
    # Tables 2 to 4 repeat Table 1's federated settings, and give an sd.
    matched = [c for c in ours if ours[c] and (c.table != 1 or c.settings["clients"] == 1)]
    for number in sorted({cell.table for cell in matched}):
        shown = [cell for cell in (ours if whole else matched) if cell.table == number]
        keys = ["data.name", "clients", "partition.alpha", *PAPER["varied"].get(number, ())]
        same = [key for key in keys if len({cell.settings.get(key) for cell in shown}) == 1]
        keys = [key for key in keys if key not in same]
        rows = []
        for cell in shown:
            start = [cell.settings["method.name"], label(cell.settings, keys) or "as above"]
            for group in ours[cell]:
                scores = [group.cell("accuracy", protocol) for protocol in PROTOCOLS]
                rows.append([*start, _choices(study, cell, group), cell.published, *scores])
            if not ours[cell]:
                rows.append([*start, "", cell.published, *["not run"] * len(PROTOCOLS)])
        header = ["method", "setting", "our choices", "paper", *PROTOCOLS.values()]
        note = f"{PAPER['note']} {PAPER['notes'].get(number, '')}".rstrip()
        title = f"Beside the paper's Table {number} (%), {label(shown[0].settings, same)}"
        context = "Our runs: " + shared(group for cell in shown for group in ours[cell])
        yield Table(title.removesuffix(", "), header, rows, note, labels=3, context=context)


def _choices(study: Study, cell: Cell, group: Group) -> str:
    """The sampler, and whatever else was swept that the paper leaves open."""
    fixed = {*HEADLINE, *STATED, *cell.settings, "method.sampler"}
    keys = ["method.sampler", *(key for key in study.swept if key not in fixed)]
    return label(group.settings, keys)
