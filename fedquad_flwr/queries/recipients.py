"""What an exchange needs to know of the clients that it asks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from fedquad_flwr.config.schema import Config
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.messages import Link, Task
from fedquad_flwr.tensors import Tensors

if TYPE_CHECKING:
    from fedquad_flwr.queries.exchange import Exchange


class Recipients(Protocol):
    """Clients, known by their numbers. A run's `Population` is one, and `Nodes` is another."""

    cfg: Config
    spec: ModelSpec | None  # None until the first greeting is over
    link: Link
    timeout: float | None  # for an exchange, in seconds
    inherited: Tensors = {}  # noqa: RUF012  # goes with every task: see models/inherited.py

    def groups(self, clients: list[int], most: int) -> list[list[int]]:
        """The clients that share a message, about `most` at the most."""
        return [[client] for client in clients]

    def address(self, task: Task) -> Task | None:
        """The task with its node and what its clients need there; None if they are away."""

    def name(self, client: int) -> str:
        """For the log."""

    def giving_cover(self, clients: Collection[int]) -> int:
        """How many of these clients have labels that count toward the cover of rare classes."""
        return len(clients)

    def gather(self, exchange: "Exchange") -> Tensors:
        """Carry out the exchange, and return its mean. Real sites do that under masks."""
        return exchange.carry(exchange)


@dataclass
class Nodes(Recipients):
    """Machines that are asked outside a round, numbered by their place in `nodes`."""

    cfg: Config
    spec: ModelSpec | None
    link: Link
    timeout: float | None
    nodes: Sequence[tuple[str, int | None]]  # a name, and its node: in a simulation, any will do

    @property
    def everyone(self) -> dict[int, int]:
        """For an exchange's `images`, of which none are asked about."""
        return dict.fromkeys(range(len(self.nodes)), 0)

    def address(self, task: Task) -> Task | None:
        node = self.nodes[task.clients[0]][1]
        return None if node is None and not self.link.simulated else replace(task, node=node)

    def name(self, client: int) -> str:
        return f"site {self.nodes[client][0]!r}"


class ClientStates(Protocol):
    """What the server keeps for each client between rounds: in a dict, or a run's files."""

    def __len__(self) -> int: ...

    def get(self, client: int, /) -> Tensors | None: ...

    def __setitem__(self, client: int, state: Tensors, /) -> None: ...
