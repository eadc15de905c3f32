"""Which column says that images belong together, so that no split may part them."""

import re
from collections import Counter

from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.readers.labels import is_missing
from fedquad_flwr.data.readers.manifests.columns import USUAL, Columns
from fedquad_flwr.data.readers.split_names import words
from fedquad_flwr.errors import FedQuadError

# Patterns of headings: a person or a thing, perhaps followed by a NUMBER, as in patient_id.
PEOPLE = (
    "patient(?:en)?|pa[cz]iente|subject|participant|person|individual|donor|proband|volunteer|mrn"
    "|^(?:pid|pat|pt|subj|患者)"
)
THINGS = (
    "lesion|nodule|tumou?r|case|study|exam|series|accession|encounter|slide|wsi|specimen|biopsy"
    "|scan|volume|video|sequence|animal|plant|group"
)
NUMBER = (
    "(?:id|uid|instanceuid|identifier|no|nr|n|num|number|nummer|numero|code|barcode|key|ref|hash"
    "|name|编号)"
)
FEWEST = 4  # a column with fewer values, such as left and right, is a property
MEASURES = {"age", "width", "height", "size", "weight", "score", "year", "date", "time"}
CODE = re.compile(r"(?=.*[^\W\d])(?=.*\d)(?![\d-]{10}T|\d+x\d+$).*")  # not a time or a size
CHANCE = 0.01  # that repeated values would all keep to one label by accident


def find_groups(columns: Columns, labels: list[str], drawn: bool) -> list[str] | None:
    """The group's cells. Where the test split is `drawn` by us, a doubt stops the run."""
    if columns.named["group"] is not None or columns.settings.rules == 1:
        return columns.take("group", columns.usual("group"))
    header, cells = columns.table.header, columns.table.columns
    people = [i for i in columns.free if _names(header[i], PEOPLE, bare=True)]
    found = sorted({*people, *columns.headed(USUAL["group"])})
    for i in columns.free:
        bare = _names(header[i], THINGS, bare=True)
        if bare and i not in found and _repeats(cells[i]):
            numbered = _names(header[i], THINGS, bare=False) or "#" in header[i]
            found += [i] if numbered or _divides(cells[i], labels) else []
    if not found:
        doubted = [
            header[i] for i in columns.free if drawn and _like_ids(header[i], cells[i], labels)
        ]
        if doubted:
            raise FedQuadError(
                f"do the rows that share a value in {some(doubted)} show one patient or object,"
                " which a test split must not cut? If so, name the column with data.columns.group."
                " If not, set data.columns.group=none"
            )
        return None
    # A patient's lesions stay together with the patient.
    widest = [i for i in found if all(_within(cells[j], cells[i]) for j in found)]
    if not widest and len(people) == 1 and not columns.headed({"group", "groupid"}):
        widest = people
    return columns.take("group", widest[:1] or found)


def _names(heading: str, kinds: str, bare: bool) -> bool:
    """Whether a heading is one of `kinds` with "id" or the like, or if `bare` also without."""
    pattern = rf".*(?:{kinds}){NUMBER}+|{NUMBER}(?:d[eu]l?|of)?(?:{kinds})"
    pattern += f"|(?:{kinds})s?" if bare else ""
    return re.fullmatch(pattern, "".join(words(heading))) is not None


def _known(cells: list[str]) -> set[str]:
    return {cell for cell in set(cells) if not is_missing(cell)}


def _repeats(cells: list[str]) -> bool:
    return any(count > 1 and not is_missing(cell) for cell, count in Counter(cells).items())


def _within(inner: list[str], outer: list[str]) -> bool:
    """Whether the rows that share a value of `inner` also share one of `outer`."""
    known = _known(inner)
    return len({pair for pair in zip(inner, outer, strict=True) if pair[0] in known}) == len(known)


def _divides(cells: list[str], labels: list[str]) -> bool:
    """Whether a column has many values, and is more than another name for the label."""
    return len(_known(cells)) >= FEWEST and not _within(labels, cells)


def _like_ids(heading: str, cells: list[str], labels: list[str]) -> bool:
    """Whether a column may hold ids: by its heading, values like P017, or one label a value."""
    if not (_repeats(cells) and _divides(cells, labels)):
        return False
    known = _known(cells)
    numbered = any(re.fullmatch(f"{NUMBER}|.*uid", word) for word in words(heading))
    if numbered or "#" in heading or heading.lower().endswith("id"):
        return True
    if len(known) < min(10, len(cells) / 4) or MEASURES & set(words(heading)):
        return False
    if all(map(CODE.fullmatch, known)):
        return True
    alike = sum((count / len(labels)) ** 2 for count in Counter(labels).values())
    repeats = sum(cell in known for cell in cells) - len(known)
    return alike**repeats < CHANCE and _within(cells, labels)
