"""Each label's AUROC, for runs whose images have several labels."""

from collections.abc import Iterator, Sequence

from fedquad_flwr.report.study import Group, Study, arrange, shared
from fedquad_flwr.report.study_tables import MEAN_AUROC, MOST_COLUMNS
from fedquad_flwr.report.table import Table

NOTE = "A label has none unless it has test images on both sides. Uncertain labels don't count."
AT_SITES = " A site's images count only where that side of the label has enough of them there."


def label_tables(study: Study) -> Iterator[Table]:
    """Labels down, runs across. Each data set gets its own tables."""
    scored = [group for group in study.groups if group.runs[0].several_labels]
    for groups in arrange(scored, ["data.name"]):
        for start in range(0, len(groups), MOST_COLUMNS):
            some = groups[start : start + MOST_COLUMNS]
            yield label_table(some, list(map(study.name, some)), study.swept)


def label_table(groups: list[Group], names: list[str], named: Sequence[str] = ()) -> Table:
    """`names` head the groups' columns, and mention the settings in `named`."""
    rows = []
    for label in groups[0].runs[0].classes:
        sides = (groups[0].stat("auroc", "labels", label, side) for side in ("present", "absent"))
        scores = (group.cell("auroc", "labels", label, "auroc", digits=3) for group in groups)
        rows.append([label, *(f"{side.mean:,.0f}" if side else "" for side in sides), *scores])
    rows.append(["mean", "", "", *(group.cell(*MEAN_AUROC.path, digits=3) for group in groups)])
    header = ["label", "images with it", "images without", *(name or "AUROC" for name in names)]
    note = NOTE + AT_SITES * any(group.runs[0].deployed for group in groups)
    return Table("AUROC by label", header, rows, note, footer=1, context=shared(groups, named))
