"""What passes between the server and a worker, and what carries it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedquad_flwr.config.schema import Config
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors


@dataclass
class Task:
    kind: str  # hello, train or survey; at a real site also centres, calibrate, score, store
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


class Round(Protocol):
    """The server's side of a round."""

    round: int
    timeout: float | None
    cfg: Config
    common: Tensors  # what every client gets

    def plan(self) -> Iterator[Task]: ...

    def fold(self, task: Task, reply: Reply) -> None: ...

    def finish(self) -> dict[str, Any]: ...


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

    def play(self, round_: Round) -> dict[str, Any]:
        """Carry one round from its plan to its finish."""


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

    def play(self, round_: Round) -> dict[str, Any]:
        for task, reply in self.exchange(round_.plan(), round_.timeout):
            round_.fold(task, reply)
        return round_.finish()
