"""The Strategy: FedAvg by image count over a seeded draw of the clients."""

from collections.abc import Iterable
from typing import Protocol

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class Clients(Protocol):
    """Who trains in a round."""

    def messages(self, content: RecordDict) -> Iterable[Message]:
        """Messages that bring `content` to the selected clients."""

    def aggregate(self, replies: Iterable[Message]) -> Aggregate:
        """The weighted mean of the replies that pass their checks, and their metrics."""


class FedQuadStrategy(FedAvg):
    def __init__(self, clients: Clients) -> None:
        super().__init__()
        self.clients = clients

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord({**config, "server-round": server_round})
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return self.clients.messages(content)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        return self.clients.aggregate(replies)
