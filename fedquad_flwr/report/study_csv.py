"""The rows of report.csv: every number in full precision, a row each."""

from collections.abc import Iterator

from fedquad_flwr.report.context import context
from fedquad_flwr.report.site_table import SITE_SCORES, site_accuracy
from fedquad_flwr.report.study import PROTOCOLS, Group, Stat, Study
from fedquad_flwr.report.study_tables import MEASURES, POSITIVE


def csv_rows(study: Study) -> Iterator[list[object]]:
    """The swept settings, a number, and the other settings, so that a row can stand alone."""
    keys = study.approach_keys + study.scenario_keys
    others = list({key: None for group in study.groups for key in context([group.settings], keys)})
    yield [*keys, "measure", "of", "mean", "sd", "seeds", "low", "high", "positive_class", *others]
    for group in study.groups:
        swept, rest = ([group.settings.get(key) for key in each] for each in (keys, others))
        for name, subject, stat in _numbers(group):
            if stat:
                low, high = stat.interval or (None, None)
                number = [name, subject, stat.mean, stat.sd, stat.seeds, low, high]
                positive = group.settings[POSITIVE] if name.startswith("binary.") else None
                yield [*swept, *number, positive, *rest]


def _numbers(group: Group) -> Iterator[tuple[str, str, Stat | None]]:
    for measure in MEASURES:
        name = ".".join(measure.path)
        yield name, "trained", group.stat(*measure.path)
        yield name, "untrained", group.stat("untrained", *measure.path)
    for protocol in PROTOCOLS:
        for index, name in enumerate(group.runs[0].classes):
            stat = group.stat("per_class_accuracy", protocol, index)
            yield f"per_class_accuracy.{protocol}", name, stat
    for label in group.runs[0].classes:
        yield "auroc.labels", label, group.stat("auroc", "labels", label, "auroc")
    for site in group.sites:
        for path in SITE_SCORES:
            yield ".".join(("sites", *path)), site, site_accuracy(group, site, path)
