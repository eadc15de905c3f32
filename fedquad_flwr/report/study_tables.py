"""A study's tables: mean ± sd over seeds, one table for each protocol."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

from fedquad_flwr.report.context import worth_saying
from fedquad_flwr.report.runs import lookup
from fedquad_flwr.report.settings import label
from fedquad_flwr.report.study import (
    GEOMETRY,
    PROTOCOLS,
    Group,
    Study,
    arrange,
    shared,
    untrained,
)
from fedquad_flwr.report.table import Table

MOST_COLUMNS = 9
POSITIVE = "eval.positive_class"


@dataclass(frozen=True)
class Measure:
    title: str
    path: tuple[str, ...]  # in summary.json
    digits: int = 2


ACCURACY = [
    Measure(f"Accuracy by {name} (%)", ("accuracy", key)) for key, name in PROTOCOLS.items()
]
BALANCED = [
    Measure(f"Balanced accuracy by {name} (%)", ("balanced_accuracy", key))
    for key, name in PROTOCOLS.items()
]
EMBEDDING = [
    Measure(name.capitalize(), ("embedding", key), 3)
    for key, name in GEOMETRY.items()
    if key != "centre_shift"
]
# What a method without a head predicts by, and all that real sites can say of it.
CENTRES = Measure("Accuracy by class centres (%)", ("centres_accuracy",))
BINARY = [
    Measure("AUROC", ("binary", "auroc"), 3),
    Measure("Sensitivity (%)", ("binary", "sensitivity")),
    Measure("Specificity (%)", ("binary", "specificity")),
]
MEAN_AUROC = Measure("Mean AUROC over the labels", ("auroc", "mean"), 3)
ALL_RIGHT = "An image counts as right if all its labels are."
CALIBRATION = Measure("Calibration error (%)", ("calibration_error",))
RETRIEVAL = [
    Measure("Recall@1 (%)", ("retrieval", "recall_at_1")),
    Measure("MAP@R (%)", ("retrieval", "map_at_r")),
]
PERSONAL = [
    Measure("Clients' mean accuracy on their own test images (%)", ("personal_accuracy",)),
    Measure(
        "The worst tenth of the clients, on their own test images (%)", ("personal_worst_tenth",)
    ),
]
VALIDATION = Measure("Score on the validation images (%)", ("validation",))
MEASURES = [
    *(*ACCURACY, CENTRES, *BALANCED, *EMBEDDING, *BINARY, MEAN_AUROC, CALIBRATION, *RETRIEVAL),
    *(*PERSONAL, VALIDATION),
]
# These get intervals, and tests against a baseline.
COMPARED = [MEAN_AUROC, *ACCURACY, BINARY[0], *PERSONAL, RETRIEVAL[0]]


def measure_tables(study: Study, measures: list[Measure]) -> Iterator[Table]:
    """Approaches down, scenarios across. Each data set and positive class gets its own tables."""
    keys = [key for key in study.scenario_keys if key != "data.name"]
    for data_set in arrange(study.groups, ["data.name"]):
        for measure in measures:
            for groups in arrange(data_set, [POSITIVE] if measure in BINARY else []):
                if any(_belongs(group, measure) for group in groups):
                    columns = arrange(groups, keys)
                    for start in range(0, len(columns), MOST_COLUMNS):
                        yield _pivot(study, measure, columns[start : start + MOST_COLUMNS], keys)


def _belongs(group: Group, measure: Measure) -> bool:
    """An accuracy that was asked for gets a table even if that only says why there is none."""
    if measure in ACCURACY:
        return group.runs[0].asked_for(measure.path[-1])
    return group.stat(*measure.path) is not None


def _cell(group: Group, measure: Measure) -> str:
    text = group.cell(*measure.path, digits=measure.digits)
    if measure == CALIBRATION and group.stat(*measure.path):
        scaled = [lookup(run.summary, "calibration", "temperature") for run in group.runs]
        if not all(scaled):
            text += ", some uncalibrated" if any(scaled) else ", uncalibrated"
    return text


def _pivot(study: Study, measure: Measure, columns: list[list[Group]], keys: list[str]) -> Table:
    groups = [group for column in columns for group in column]
    rows = []
    for row in arrange(groups, study.approach_keys):
        found = [next((group for group in column if group in row), None) for column in columns]
        cells = [_cell(g, measure) if g else "not run" for g in found]
        rows.append([study.approach(row[0]), *cells])
    floors = []
    for name, network in networks(study, groups):
        stats = [untrained((g for g in each if g in network), *measure.path) for each in columns]
        if any(stats):
            floors.append([name, *(s.text(measure.digits) if s else "not run" for s in stats)])
    header = [label(column[0].settings, keys) or "mean ± sd" for column in columns]
    title = f"{measure.title}, {groups[0].settings['data.name']}"
    if measure in BINARY:
        title += f", positive class: {groups[0].settings[POSITIVE]}"
    context = shared(groups, besides=["data.name", *study.approach_keys, *keys])
    note = ALL_RIGHT if measure in ACCURACY and groups[0].runs[0].several_labels else ""
    return Table(
        title, ["method", *header], rows + floors, note, footer=len(floors), context=context
    )


def networks(study: Study, groups: list[Group]) -> Iterator[tuple[str, list[Group]]]:
    """The groups that share an untrained network, and its name."""
    shape = ("model.backbone", "model.embedding")
    keys = [key for key in study.swept + study.following if key in shape]
    for network in arrange(groups, keys):
        yield f"untrained, {label(network[0].settings, keys)}".removesuffix(", "), network


def privacy_table(study: Study) -> Iterator[Table]:
    if any(group.privacy for group in study.groups):
        rows = [[study.name(group), *privacy_in_words(group)] for group in study.groups]
        note = "Epsilon is the most that any one seed's run spent. Runs on the same people add up."
        yield Table("Privacy spent", ["runs", "epsilon", "delta", "unit"], rows, note)


def privacy_in_words(group: Group) -> list[str]:
    """Epsilon, delta and the unit. Epsilon is rounded up, so that it promises no more than held."""
    if not (spent := group.privacy):
        return ["no guarantee", "", ""]
    epsilon = Context(3, ROUND_CEILING).create_decimal(repr(spent["epsilon"]))
    return [f"{float(epsilon):g}", f"{spent['delta']:g}", spent["unit"]]


def following_table(study: Study) -> Iterator[Table]:
    """The settings that differ in step with the swept ones, and that no other table shows."""
    if keys := [key for key in study.following if _unsaid(study, key)]:
        rows = [
            [study.name(group), *(str(group.settings.get(key, "")) for key in keys)]
            for group in study.groups
        ]
        yield Table("Settings that differ along with the swept ones", ["runs", *keys], rows)


def _unsaid(study: Study, key: str) -> bool:
    having = [group.settings for group in study.groups if key in group.settings]
    if key.startswith(("data.", "runtime.precision", "test_images", "classes")):
        return False  # the data's name or the precision that was used stands for it
    if key.startswith("method.terms") and not any(worth_saying(each, key) for each in having):
        return False
    return len({each[key] for each in having}) > 1  # else each table's context has it


def left_out_table(study: Study) -> Iterator[Table]:
    if study.left_out:
        rows = [[str(folder), reason] for folder, reason in study.left_out.items()]
        yield Table("Left out", ["run", "why"], rows, labels=2)
