"""Tables with a row for each finding or box, made into tables with a row for each image."""

from collections import defaultdict

from fedquad_flwr.data.readers.manifests.columns import Columns, mark_of
from fedquad_flwr.data.readers.manifests.header import Table, key
from fedquad_flwr.data.readers.manifests.locate import Finder, sample
from fedquad_flwr.data.readers.several_labels import NO_FINDING, SEPARATORS
from fedquad_flwr.errors import FedQuadError

BOXES = (
    {"x", "y", "width", "height"},
    {"x", "y", "w", "h"},
    {"x1", "y1", "x2", "y2"},
    {"xmin", "ymin", "xmax", "ymax"},
    {"bboxx", "y", "w", "h"},  # "Bbox [x,y,w,h]", cut at its commas
)


def with_label_columns(table: Table, finder: Finder) -> Table:
    """The table as it is, unless under `ID,Label` its rows read `IMAGE_LABEL,1` and so on."""
    keys = list(map(key, table.header))
    if not {"id", "label"} <= set(keys):
        return table
    ids, cells = (table.columns[keys.index(each)] for each in ("id", "label"))
    tried = [cell for cell in sample(ids) if "_" in cell]
    if not tried or any(mark_of(cell) is None for cell in set(cells)):
        return table
    is_image = finder.test_for(tried)
    if any(map(is_image, tried)) or not any(is_image(cell.rpartition("_")[0]) for cell in tried):
        return table
    first: dict[str, int] = {}
    marks = defaultdict[str, dict[str, str]](dict)  # by label, then by image
    for row, (name, cell) in enumerate(zip(ids, cells, strict=True)):
        image, _, label = name.rpartition("_")
        first.setdefault(image, row)
        if marks[label].setdefault(image, cell) != cell:
            raise FedQuadError(f"line {table.lines[row]} and an earlier one differ on {name!r}")
    others = [i for i, each in enumerate(keys) if each not in ("id", "label")]
    return Table(
        ["path", *marks, *(table.header[i] for i in others)],
        [table.lines[row] for row in first.values()],
        [
            list(first),
            *([said.get(image, "NA") for image in first] for said in marks.values()),
            *([table.columns[i][row] for row in first.values()] for i in others),
        ],
        headed=True,
    )


def one_row_each(
    columns: Columns, paths: list[str], labels: list[str]
) -> tuple[list[str], list[str]]:
    """Each image's path and labels. The table in `columns` keeps each image's first row.

    Unless the table has boxes or several labels were asked for, a second row is likely a mistake.
    It is then left in place, to be refused. So is one that names another site, split or group.
    """
    table, asked = columns.table, columns.settings.labels
    headings = set(map(key, table.header))
    box = next((each for each in BOXES if each <= headings), set())
    if not (box or asked in ("several", "words")) or len(set(paths)) == len(paths):
        return paths, labels
    placing = [*columns.usual("site"), *columns.usual("group"), *columns.split_columns()]
    must_agree = [table.columns[i] for i in placing]
    must_agree += [labels] if asked == "one" or columns.label_columns else []
    rows = defaultdict[tuple[str, ...], list[int]](list)
    for row, image in enumerate(zip(paths, *must_agree, strict=True)):
        rows[image].append(row)
    if len(rows) == len(paths):
        return paths, labels

    columns.notes.append(
        f"{len(paths):,} rows are joined into one for each of {len(rows):,} images"
    )
    columns.free = [i for i in columns.free if key(table.header[i]) not in box]
    first = [own[0] for own in rows.values()]
    table.lines = [table.lines[row] for row in first]
    table.columns = [[cells[row] for row in first] for cells in table.columns]
    used = set("".join(set(labels))) - ({","} if asked == "auto" else set())
    separator = next((each for each in SEPARATORS if each in used), SEPARATORS[0])
    joined = [_joined({labels[row] for row in own}, separator) for own in rows.values()]
    return [paths[row] for row in first], joined


def _joined(cells: set[str], separator: str) -> str:
    """A finding counts if any of the image's rows has it."""
    findings = sorted(cell for cell in cells if cell and not NO_FINDING.fullmatch(cell))
    return separator.join(findings) or max(cells)
