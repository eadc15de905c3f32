"""The rows of report.csv: every number in full precision, a row each."""

from collections.abc import Iterator, Sequence

from fedquad_flwr.report.baseline import Comparison
from fedquad_flwr.report.context import context
from fedquad_flwr.report.significance import interval_of_mean
from fedquad_flwr.report.site_table import SITE_SCORES, site_accuracy
from fedquad_flwr.report.study import PROTOCOLS, Group, Stat, Study
from fedquad_flwr.report.study_tables import MEASURES, POSITIVE
from fedquad_flwr.report.target import cost_of


def csv_rows(
    study: Study, comparisons: Sequence[Comparison] = (), targets: Sequence[float] = ()
) -> Iterator[list[object]]:
    """The swept settings, a number, and the other settings, so that a row can stand alone."""
    keys = study.approach_keys + study.scenario_keys
    others = list({key: None for group in study.groups for key in context([group.settings], keys)})
    columns = ["measure", "of", "mean", "sd", "seeds", "low", "high", "positive_class"]
    columns += ["p", "holm_p"] * bool(comparisons)
    columns += ["epsilon", "delta", "unit"] * any(group.privacy for group in study.groups)
    yield [*keys, *columns, *others]
    for group in study.groups:
        swept, rest = ([group.settings.get(key) for key in each] for each in (keys, others))
        numbers: list[tuple[str, str, Stat | None, dict[str, float | None]]]
        numbers = [(*each, {}) for each in (*_numbers(group), *_costs(group, targets))]
        for each in (each for each in comparisons if each.group is group):
            name, against = ".".join(each.measure.path), f"minus {study.approach(each.baseline)}"
            numbers.append((name, against, each.difference, {"p": each.p, "holm_p": each.holm_p}))
        for name, subject, stat, test in numbers:
            if stat:
                over_seeds = None if name.startswith("sites.") else interval_of_mean(stat)
                low, high = stat.interval or over_seeds or (None, None)
                positive = group.settings[POSITIVE] if name.startswith("binary.") else None
                cells = {"measure": name, "of": subject, "low": low, "high": high, **vars(stat)}
                cells = (group.privacy or {}) | cells | test | {"positive_class": positive}
                yield [*swept, *map(cells.get, columns), *rest]


def _costs(group: Group, targets: Sequence[float]) -> Iterator[tuple[str, str, Stat | None]]:
    for target in targets:
        cost = cost_of(group, target)
        yield "seeds_at_target", f"{target:g}", Stat(cost.reached, None, len(group.runs))
        yield "rounds_to_target", f"{target:g}", cost.rounds
        yield "bytes_to_target", f"{target:g}", cost.bytes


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
