"""A study's tables: mean ± sd over seeds, one table for each protocol."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedquad_flwr.report.runs import lookup
from fedquad_flwr.report.settings import label
from fedquad_flwr.report.study import GEOMETRY, PROTOCOLS, Group, Stat, Study, arrange, untrained
from fedquad_flwr.report.table import Table

MOST_COLUMNS = 9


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
SITE_SIZES = {"training images": ("train_images",), "test images": ("test_images",)}
SITE_SCORES = {
    "federated model": ("accuracy",),
    "local only, own test images": ("local_only", "own"),
    "local only, all test images": ("local_only", "all"),
}


def measure_tables(study: Study, measures: list[Measure]) -> Iterator[Table]:
    """Approaches down, scenarios across. Each data set gets its own tables."""
    keys = [key for key in study.scenario_keys if key != "data.name"]
    for groups in arrange(study.groups, ["data.name"]):
        columns = arrange(groups, keys)
        for measure in measures:
            if measure in ACCURACY or any(group.stat(*measure.path) for group in groups):
                for start in range(0, len(columns), MOST_COLUMNS):
                    yield _pivot(study, measure, columns[start : start + MOST_COLUMNS], keys)


def _pivot(study: Study, measure: Measure, columns: list[list[Group]], keys: list[str]) -> Table:
    groups = [group for column in columns for group in column]
    rows = []
    for row in arrange(groups, study.approach_keys):
        found = [next((group for group in column if group in row), None) for column in columns]
        cells = [g.cell(*measure.path, digits=measure.digits) if g else "not run" for g in found]
        rows.append([study.approach(row[0]), *cells])
    floors = []
    for name, network in networks(study, groups):
        stats = [untrained((g for g in each if g in network), *measure.path) for each in columns]
        if any(stats):
            floors.append([name, *(s.text(measure.digits) if s else "not run" for s in stats)])
    header = [label(column[0].settings, keys) or "mean ± sd" for column in columns]
    title = f"{measure.title}, {groups[0].settings['data.name']}"
    positives = {lookup(group.runs[0].summary, "binary", "positive") for group in groups} - {None}
    note = f"Positive class: {', '.join(sorted(positives))}." if measure in BINARY else ""
    return Table(title, ["method", *header], rows + floors, note, floor=len(floors))


def networks(study: Study, groups: list[Group]) -> Iterator[tuple[str, list[Group]]]:
    """The groups that share an untrained network, and its name."""
    shape = ("model.backbone", "model.embedding")
    keys = [key for key in study.swept + study.following if key in shape]
    for network in arrange(groups, keys):
        yield f"untrained, {label(network[0].settings, keys)}".removesuffix(", "), network


def site_tables(study: Study) -> Iterator[Table]:
    for group in study.groups:
        yield from site_table(group, f"Accuracy by site (%), {study.name(group)}")


def site_table(group: Group, title: str) -> Iterator[Table]:
    """Each site's accuracy, beside what it would have had alone."""
    columns = {
        name: path
        for name, path in (SITE_SIZES | SITE_SCORES).items()
        if any(group.stat("sites", site, *path) for site in group.sites)
    }

    def text(stat: Stat) -> str:
        """Beside counts of images, "n=1" would read as one more."""
        return stat.text().replace("n=", "seeds: ") if stat.sd is not None else f"{stat.mean:.2f}"

    def cell(site: str, name: str) -> str:
        stat = group.stat("sites", site, *columns[name])
        if stat is None:
            return "not available"
        return f"{stat.mean:,.0f}" if name in SITE_SIZES else text(stat)

    if rows := [[site, *(cell(site, name) for name in columns)] for site in group.sites]:
        note = "By the head, or by class centres for a method without one."
        if whole := group.stat("accuracy", "head") or group.stat("centres_accuracy"):
            note += f" The federated model on all test images: {text(whole)}."
        yield Table(title, ["site", *columns], rows, note)


def following_table(study: Study) -> Iterator[Table]:
    """Settings that differ without being a row or a column, but for those that a name brings."""
    named = [key.removesuffix("name") for key in study.swept if key.endswith(".name")]
    brought = (*named, "method.terms", "partition.", "runtime.precision", "test_images", "classes")
    shared = ("method.sampler", "method.mining")
    if keys := [key for key in study.following if key in shared or not key.startswith(brought)]:
        rows = [
            [study.name(group), *(str(group.settings.get(key)) for key in keys)]
            for group in study.groups
        ]
        yield Table("Settings that differ along with the swept ones", ["runs", *keys], rows)


def left_out_table(study: Study) -> Iterator[Table]:
    if study.left_out:
        rows = [[str(folder), reason] for folder, reason in study.left_out.items()]
        yield Table("Left out", ["run", "why"], rows, labels=2)


def csv_rows(study: Study) -> Iterator[list[object]]:
    """Every number in full precision, a row each."""
    keys = study.approach_keys + study.scenario_keys
    yield [*keys, "measure", "of", "mean", "sd", "seeds"]
    for group in study.groups:
        settings = [group.settings.get(key) for key in keys]
        for name, subject, path in _numbers(group):
            if stat := group.stat(*path):
                yield [*settings, name, subject, stat.mean, stat.sd, stat.seeds]


def _numbers(group: Group) -> Iterator[tuple[str, str, tuple[str | int, ...]]]:
    for measure in (*ACCURACY, CENTRES, *BALANCED, *EMBEDDING, *BINARY):
        yield ".".join(measure.path), "trained", measure.path
        yield ".".join(measure.path), "untrained", ("untrained", *measure.path)
    for protocol in PROTOCOLS:
        for index, name in enumerate(group.runs[0].classes):
            yield f"per_class_accuracy.{protocol}", name, ("per_class_accuracy", protocol, index)
    for site in group.sites:
        for path in SITE_SCORES.values():
            yield ".".join(("sites", *path)), site, ("sites", site, *path)
