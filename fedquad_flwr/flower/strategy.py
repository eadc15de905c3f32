"""The Strategy: FedAvg by image count over a seeded draw of the clients, carried over Flower."""

from collections.abc import Iterable, Iterator
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedquad_flwr.federation.messages import Reply, Round, Task
from fedquad_flwr.flower.courier import Courier


class FedQuadStrategy(Strategy):
    """The `Link` of a run on Flower. The round's logic is `federation.Coordinator`'s.

    `play` takes the place of `Strategy.start`, which holds every reply in memory, cannot resume,
    and carries on when every client has failed.
    """

    round: Round
    line: dict[str, Any]

    def __init__(self, courier: Courier) -> None:
        self.courier = courier
        self.simulated = courier.engine is not None

    def play(self, round_: Round) -> dict[str, Any]:
        self.round, number, grid = round_, round_.round, self.courier.grid
        messages = self.configure_train(number, ArrayRecord(), ConfigRecord(), grid)
        self.aggregate_train(number, self.courier.deliver(messages, round_.timeout))
        return self.line

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A message for each group of the selected clients. The round holds the model."""
        return (self.courier.address(task, self.round.timeout) for task in self.round.plan())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        for task, reply in self.courier.match(replies):
            self.round.fold(task, reply)
        self.line = self.round.finish()
        numbers = {key: value for key, value in self.line.items() if isinstance(value, int | float)}
        return None, MetricRecord(dict(numbers))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """None as part of a round: scoring goes through `exchange`, when it is due."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        """The run logs its own first line."""

    def nodes(self) -> dict[int, str]:
        return self.courier.nodes()

    def workers(self) -> int:
        return self.courier.engine.workers() if self.courier.engine else len(self.nodes())

    def exchange(
        self, tasks: Iterable[Task], timeout: float | None
    ) -> Iterator[tuple[Task, Reply]]:
        return self.courier.exchange(tasks, timeout)
