"""How a query says what a client may send in reply."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, Literal

from fedquad_flwr.queries.messages import Task


class Combine(Enum):
    MEAN = "averaged by image count, in fixed point"
    SUM = "whole numbers that are added up"
    EACH = "kept for each client"


@dataclass(frozen=True)
class Field:
    """One value in a reply: a tensor, or with `accepts` a plain value."""

    name: str  # a * stands for any name, such as those that a method's terms choose
    combine: Combine
    # Each axis has a length, the name of one in `catalogue.axes`, or None for any length.
    shape: tuple[int | str | None, ...] | None = None
    _: KW_ONLY
    # How far one image can move the client's sum, in the p-`norm`, or None if there is no bound.
    # A client can move it as far as all its images can. The server refuses anything larger.
    sensitivity: float | None = None
    norm: float = 1
    signed: bool = False  # whether a bounded field can be negative
    over: str | None = None  # the field that counts the images in this one, if they aren't all
    thresholded: bool = False  # whether small classes are left out of it
    accepts: Callable[[Any], bool] | None = None  # whether a plain value is well formed
    optional: bool = False
    only: Literal["site", "simulation"] | None = None
    when: Callable[[Task], bool] = lambda _: True  # the tasks that ask for it

    @property
    def key(self) -> str:
        """Its name in a reply, where all that is averaged lies under `update/`."""
        return "update/" * (self.combine is Combine.MEAN) + self.name

    @property
    def is_open(self) -> bool:
        return "*" in self.name or self.shape is None or None in self.shape

    def matches(self, key: str) -> bool:
        return fnmatchcase(key, self.key)


@dataclass(frozen=True)
class Query:
    """One kind of exchange between the server and its clients."""

    kind: str  # as its tasks name it
    title: str  # as the log names it
    fields: tuple[Field, ...]
    quorum: bool = True  # whether the run stops unless `faults.quorum` of the clients deliver
    failure: str | None = "is left out"  # the log's words for a client that doesn't deliver
    each_round: bool = False  # whether its round, and not its model, tells it from others of a run
    noised: bool = False  # whether real sites add noise, which is sized for all who are asked
    # Names a plain value that contradicts the task or another value, if one does.
    contradiction: Callable[[Task, dict[str, Any]], str | None] = lambda task, values: None

    def asked_for(self, task: Task, at_site: bool) -> list[Field]:
        here = (None, "site" if at_site else "simulation")
        return [field for field in self.fields if field.only in here and field.when(task)]
