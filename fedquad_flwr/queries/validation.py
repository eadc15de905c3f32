"""The server's check of a reply against its query's declaration."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fedquad_flwr.queries.catalogue import axes
from fedquad_flwr.queries.declaration import Combine, Field, Query
from fedquad_flwr.queries.messages import BadReply, Task
from fedquad_flwr.queries.private import PRIVATE

ROUNDING = 0.1  # fp32 is several percent off after adding up millions of equal shares


def validate(
    query: Query, task: Task, at_site: bool, sent: dict[str, Any], images: int | None
) -> None:
    """Raise BadReply unless all that was `sent` is declared, and all that is declared was sent.

    `images` is the most that the sender can have counted, or None for a group's partial sum.
    """
    fields, lengths = query.asked_for(task, at_site), axes(task)
    if at_site and query.kind == PRIVATE.kind:  # its noise has no bound
        images = None
    if not all(any(field.matches(key) for field in fields) for key in sent):
        raise BadReply("it sent a field that nobody asked for")
    for field in fields:
        values = [value for key, value in sent.items() if field.matches(key)]
        fits = all(_is_well_formed(field, value, lengths) for value in values)
        if not fits or not (values or field.optional):
            raise BadReply(f"its {query.title} is malformed ({field.name})")
        if field.sensitivity is not None and images is not None:
            for value in values:
                _check_bound(field, value, int(sent[field.over]) if field.over else images)
    if name := query.contradiction(task, sent):
        raise BadReply(f"its {query.title} is malformed ({name})")


def is_report(name: str) -> bool:
    """Whether this part of a round's update comes from the method's terms."""
    return name.startswith(("reported/", "class_sums/", "class_counts/"))


def check_reports(update: Collection[str], always: Collection[str] | None) -> None:
    """Raise BadReply unless the update has just the reports that its method `always` makes.

    That is None for a user's terms, whose reports may go by a client's state or images.
    """
    found = set(filter(is_report, update))
    if always is not None and (wrong := found.symmetric_difference(always)):
        raise BadReply(f"its {min(wrong)} is not what the method reports")
    sums, counts = (
        {name.removeprefix(kind) for name in found if name.startswith(kind)}
        for kind in ("class_sums/", "class_counts/")
    )
    if sums != counts:
        raise BadReply("its sums and counts by class don't match")


def _is_well_formed(field: Field, value: Any, lengths: dict[str, int]) -> bool:
    if field.accepts:
        return field.accepts(value)
    if not isinstance(value, Tensor) or field.shape is None:
        return isinstance(value, Tensor)
    wanted = [lengths[axis] if isinstance(axis, str) else axis for axis in field.shape]
    typed = field.combine is Combine.MEAN or value.dtype == torch.int64  # the sum checks a mean's
    fits = (length in (None, found) for length, found in zip(wanted, value.shape, strict=True))
    return typed and value.ndim == len(wanted) and all(fits)


def _check_bound(field: Field, value: Tensor, images: int) -> None:
    """A site that counted more than it has would weigh more than the others."""
    assert field.sensitivity is not None
    most = field.sensitivity * (1 + ROUNDING if field.combine is Combine.MEAN else images)
    numbers = value.double()
    if (not field.signed and numbers.min() < 0) or not numbers.norm(field.norm) <= most:
        raise BadReply(
            f"its {field.name} cannot be of the images that it joined with: if they have changed, "
            "restart its SuperNode"
        )
