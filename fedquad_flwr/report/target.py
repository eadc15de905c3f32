"""The rounds and the bytes that runs take to reach a target accuracy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedquad_flwr.report.runs import Run, lookup
from fedquad_flwr.report.study import Group, Stat, Study, shared
from fedquad_flwr.report.table import Table

NOTE = (
    "The first scored round at which the model's own classifier reaches it on the test images, so "
    "eval.every sets the precision. Bytes are those down and up. A mean takes all the seeds."
)


class Cost(NamedTuple):
    """Both are None unless every seed reached the target: a mean of the rest would flatter."""

    reached: int  # seeds
    rounds: Stat | None
    bytes: Stat | None


def cost_of(group: Group, target: float) -> Cost:
    found = [each for run in group.runs if (each := _first(run, target))]
    if len(found) < len(group.runs):
        return Cost(len(found), None, None)
    return Cost(len(found), *(Stat.of(column) for column in zip(*found, strict=True)))


def _first(run: Run, target: float) -> tuple[int, int | None] | None:
    sent = 0
    for line in run.metrics:
        sent += sum((line.get("bytes") or {}).values())
        # The last round scores the final model, which may have needed more, such as a read-out.
        if line is run.metrics[-1] and run.summary.get("bytes"):
            sent = sum(run.summary["bytes"].values())
        accuracy = lookup(line, "accuracy", "head")
        accuracy = line.get("centres_accuracy") if accuracy is None else accuracy
        if accuracy is not None and accuracy >= target:
            return line["round"], sent or None
    return None


def target_tables(study: Study, targets: Sequence[float]) -> Iterator[Table]:
    for target in targets:
        rows = []
        for group in study.groups:
            reached, rounds, sent = cost_of(group, target)
            cells = [rounds.text(1), _megabytes(sent)] if rounds else ["not reached", ""]
            rows.append([study.name(group), f"{reached} of {len(group.runs)}", *cells])
        title, header = f"To reach {target:g}% accuracy", ["runs", "seeds that did", "rounds", "MB"]
        yield Table(title, header, rows, NOTE, context=shared(study.groups))


def _megabytes(sent: Stat | None) -> str:
    if sent is None:
        return "not recorded"
    return Stat(sent.mean / 1e6, sent.sd and sent.sd / 1e6, sent.seeds).text(1)
