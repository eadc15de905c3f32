"""Cells and labels that would silently become a class, a site or a patient of their own."""

import re
import unicodedata
from collections.abc import Iterable

from fedquad_flwr.data.dataset import some, sorted_names
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_of, splits_of
from fedquad_flwr.errors import FedQuadError

# How people, spreadsheets, databases, pandas and R write that there is no value.
NO_VALUE = re.compile(
    r"""(?ix) [-–—?.\s]* | \[\s*\] | \\N | \#[A-Z/0 _]+[!?] | Err:\d+
    | [<(\[\#]? (n[/.]?a\.? | nan | (?-i:NaT) | null | none | nil | missing | undefined
    | blank(?=\)) | tbd | not[ _]available | no[ _]label | unlabell?ed) [>)\]]?"""
)
LIST = re.compile(r"""[\[({]\s*(['"].*,.*['"]|[\d.]+([ ,]+[\d.]+)+)\s*[\])}]|[01]( [01]){2,}""")
SEPARATOR = re.compile(r"\s*[|;,+&/]\s*|\s+and\s+|\s+")
MOST_WORDS = 30  # a longer label is a caption


def is_missing(cell: str) -> bool:
    return NO_VALUE.fullmatch(cell) is not None


def check_labels(labels: Iterable[str], asked: str = "auto") -> None:
    """For cells that are one class each. `asked` is `data.labels`."""
    names = set(labels)
    check_not_splits("label", names)
    known = {tuple(SEPARATOR.split(name)): name for name in sorted(names)}
    for parts, name in known.items():
        if is_missing(name) or split_of(name) == UNLABELLED:
            raise FedQuadError(
                f"the label {name!r} says that some images have no label. Leave them out, or"
                " rename it if it is a class"
            )
        listed = {part.strip() for part in re.split("[|;]", name)}
        doubted = LIST.fullmatch(name) or (len(listed) > 1 and listed & names)
        if asked == "auto" and (doubted or _joins(parts, known)):
            why = "looks like a list" if LIST.fullmatch(name) else "holds another image's label"
            how = "several" if re.search(r"[|;,]|^[01]( [01])+$", name) else "words"
            raise FedQuadError(
                f"is {name!r} one class or several labels? It {why}. Set data.labels=one or"
                f" data.labels={how}"
            )


def _joins(parts: tuple[str, ...], known: dict[tuple[str, ...], str]) -> bool:
    """Whether a label is other labels end to end, or another one's words in a new order."""
    if not 1 < len(parts) <= MOST_WORDS:
        return False
    starts = [0]
    for end in range(1, len(parts) + 1):
        pieces = (parts[start:end] for start in starts)
        if any(piece in known and piece != parts for piece in pieces):
            starts.append(end)
    return starts[-1] == len(parts) or (parts[::-1] != parts and parts[::-1] in known)


def check_not_splits(role: str, values: Iterable[str]) -> None:
    names = sorted(set(values))
    if len(set(splits_of(names) or ())) > 1:
        raise FedQuadError(
            f"each {role} is the name of a split ({some(names)}). In a manifest, name the right"
            f" columns with data.columns.split and data.columns.{role}"
        )


def check_spelling(role: str, values: Iterable[str]) -> None:
    """Cat and cat, or 007 and 7, would be two classes, sites or patients."""
    first: dict[str, str] = {}
    for value in sorted_names(values):
        if (twin := first.setdefault(_gist(value), value)) != value:
            raise FedQuadError(
                f"is the {role} {twin!r} the same as {value!r}? Spell them alike if so,"
                " and more differently if not"
            )


def _gist(name: str) -> str:
    """What is left of a name without its case, invisible characters and number format."""
    name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    if re.fullmatch(r"[0-9]{1,3}([ ,][0-9]{3})+", name):
        name = re.sub("[ ,]", "", name)
    if re.fullmatch(r"[0-9]{1,15}|[0-9]\.[0-9]+[Ee]\+[0-9]{2}", name):
        return str(float(name))
    return name.casefold() if len(name) > 1 else name  # A and a are two classes of letters
