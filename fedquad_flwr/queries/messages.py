"""What passes between the server and a worker, and what carries it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedquad_flwr.config.schema import Config
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors


@dataclass
class Task:
    kind: str  # that of a query in `catalogue`
    cfg: Config
    spec: ModelSpec | None = None
    round: int = 0
    clients: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # plain values
    tensors: Tensors = field(default_factory=dict)
    node: int | None = None  # None: any node will do


@dataclass
class Reply:
    details: dict[str, Any] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)
    error: str | None = None


class BadReply(Exception):
    """A reply that must not be used. The text says why, as in "its loss has the wrong shape"."""


class Round(Protocol):
    """A query in flight, as its transport sees it. `Exchange` says what each member is."""

    cfg: Config
    round: int
    timeout: float | None
    common: Tensors

    def plan(self) -> Iterator[Task]: ...

    def fold(self, task: Task, reply: Reply) -> None: ...

    def finish(self) -> Tensors: ...


class Link(Protocol):
    """Carries tasks to nodes."""

    simulated: bool

    def nodes(self) -> dict[int, str]:
        """The connected nodes, each with its registered name or an empty one."""

    def workers(self) -> int:
        """In a simulation, the processes that serve the nodes. Waits until they exist."""

    def exchange(
        self, tasks: Iterable[Task], timeout: float | None
    ) -> Iterator[tuple[Task, Reply]]:
        """Replies as they come. A task that isn't answered in time gets an error reply."""

    def play(self, round_: Round) -> Tensors:
        """As `carry`, for a round of training. On Flower, that is the Strategy's job."""


def carry(link: Link, round_: Round) -> Tensors:
    """Send the planned tasks, and fold in each reply as it comes. Returns the clients' mean."""
    for task, reply in link.exchange(round_.plan(), round_.timeout):
        round_.fold(task, reply)
    return round_.finish()


class DirectLink:
    """Calls a worker in this process, for tests, benchmarks and debuggers."""

    simulated = True

    def __init__(self, handle: Callable[[Task], Reply], nodes: int = 1) -> None:
        self._handle, self._nodes = handle, nodes

    def nodes(self) -> dict[int, str]:
        return dict.fromkeys(range(self._nodes), "")

    def workers(self) -> int:
        return 1

    def exchange(
        self, tasks: Iterable[Task], timeout: float | None
    ) -> Iterator[tuple[Task, Reply]]:
        return ((task, self._handle(task)) for task in tasks)

    def play(self, round_: Round) -> Tensors:
        return carry(self, round_)
