"""Each approach against a baseline. Runs with one seed share their split, so they are paired."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fedquad_flwr.data.dataset import some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.report.runs import lookup
from fedquad_flwr.report.settings import values_of
from fedquad_flwr.report.significance import FEWEST_PAIRS, holm, interval_of_mean, paired_p
from fedquad_flwr.report.study import Group, Stat, Study, arrange, shared
from fedquad_flwr.report.study_tables import COMPARED, Measure
from fedquad_flwr.report.table import Table

LEVEL = 0.05
INTERVALS = "The interval is Student's, over the seeds, and takes the test images as given."
TESTS = (
    "A paired, two-sided t-test over the seeds that both have. Holm's p allows for all the tests "
    f"in this table, and the verdict goes by it, at {LEVEL}. The intervals don't allow for them."
)


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    group: Group
    baseline: Group
    difference: Stat  # the group's score less the baseline's, over their common seeds
    p: float | None
    holm_p: float | None = None

    @property
    def verdict(self) -> str:
        if self.holm_p is None:
            return "too few seeds" if self.difference.seeds < FEWEST_PAIRS else "no spread to test"
        if self.holm_p >= LEVEL:
            return "not shown to differ"
        return "higher" if self.difference.mean > 0 else "lower"


def compare(study: Study, name: str) -> list[Comparison]:
    """`name` is the baseline's row in the tables, or its method."""
    pairs, found = list(_pairs(study, name)), []
    for measure in COMPARED:
        family = [
            Comparison(measure, group, baseline, difference, paired_p(difference))
            for group, baseline in pairs
            if (difference := _difference(group, baseline, measure))
        ]
        adjusted = iter(holm([each.p for each in family if each.p is not None]))
        found += [c if c.p is None else replace(c, holm_p=next(adjusted)) for c in family]
    if not found:
        rows = list(dict.fromkeys(map(study.approach, study.groups)))
        raise FedQuadError(
            f"--baseline {name} must name a row or a method that shares its setting and a seed "
            f"with another. The rows are {some(rows)}"
        )
    return found


def _pairs(study: Study, name: str) -> Iterator[tuple[Group, Group]]:
    """Of a method's several rows, the baseline is the one with the same settings beside its own."""
    keys = [key for key in study.approach_keys if not key.startswith("method.")]
    for groups in arrange(study.groups, study.scenario_keys):
        named = [group for group in groups if study.approach(group) == name]
        named = named or [group for group in groups if group.settings["method.name"] == name]
        for group in (group for group in groups if named and group not in named):
            own = values_of(group.settings, keys)
            fitting = [g for g in named if len(named) == 1 or values_of(g.settings, keys) == own]
            if len(fitting) != 1:
                rows = some([study.approach(each) for each in named])
                raise FedQuadError(f"--baseline {name} has several rows: name one of {rows}")
            yield group, fitting[0]


def _difference(group: Group, baseline: Group, measure: Measure) -> Stat | None:
    ours, theirs = (
        {run.seed: x for run in each.runs if (x := lookup(run.summary, *measure.path)) is not None}
        for each in (group, baseline)
    )
    return Stat.of(ours[seed] - theirs[seed] for seed in ours if seed in theirs)


def baseline_tables(study: Study, comparisons: list[Comparison]) -> Iterator[Table]:
    header = ["runs", "baseline", "difference [95% CI]", "seeds", "p", "Holm's p", "verdict"]
    for measure in COMPARED:
        if family := [each for each in comparisons if each.measure == measure]:
            rows = [
                [
                    *(study.name(each.group), study.approach(each.baseline)),
                    *(_with_interval(each.difference, measure, "+"), str(each.difference.seeds)),
                    *("" if p is None else f"{p:.2g}" for p in (each.p, each.holm_p)),
                    each.verdict,
                ]
                for each in family
            ]
            title, context = f"{measure.title}, against the baseline", shared(study.groups)
            yield Table(title, header, rows, TESTS, labels=2, context=context)


def interval_tables(study: Study) -> Iterator[Table]:
    """For the scores that some runs have two seeds of."""
    for measure in COMPARED:
        stats = {group: stat for group in study.groups if (stat := group.stat(*measure.path))}
        if any(stat.seeds > 1 for stat in stats.values()):
            rows = [
                [study.name(group), _with_interval(stat, measure), str(stat.seeds)]
                for group, stat in stats.items()
            ]
            title, header = f"{measure.title}, with intervals", ["runs", "mean [95% CI]", "seeds"]
            yield Table(title, header, rows, INTERVALS, context=shared(stats))


def _with_interval(stat: Stat, measure: Measure, sign: str = "") -> str:
    numbers = (stat.mean, *(interval_of_mean(stat) or ()))
    mean, *ends = (f"{each:{sign}.{measure.digits}f}" for each in numbers)
    return f"{mean} [{', '.join(ends)}]" if ends else mean
