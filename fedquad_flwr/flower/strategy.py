"""The Strategy: the weighted mean over a seeded draw of the clients."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.nodes import log, wait_for_nodes
from fedquad_flwr.flower.replies import faults, mean_arrays, mean_metrics
from fedquad_flwr.participation import draw, share_of

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class Clients(Protocol):
    """Those who train, where they are not simply the grid's nodes."""

    def messages(self, content: RecordDict) -> Iterable[Message]:
        """Messages that bring `content` to the round's selected clients."""

    def aggregate(self, replies: Iterable[Message]) -> Aggregate:
        """The aggregate of the replies that pass their checks."""


class FedQuadStrategy(FedAvg):
    """Flower's FedAvg, with all its arguments, and a result that depends on the seed alone.

    `seed` decides which nodes are selected in each round. `clients` is for FedQuad's own runs,
    in which one message may be for many virtual clients. Either way `participation.draw`
    selects, and a `WeightedSum` averages.
    """

    def __init__(
        self, *args: Any, seed: int = 0, clients: Clients | None = None, **kwargs: Any
    ) -> None:
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn")[max(0, len(args) - 8) :]:
            kwargs[name] = kwargs.get(name) or mean_metrics
        super().__init__(*args, **kwargs)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise FedQuadError(f"seed must be a whole number from 0 up, not {seed!r}")
        for name in ("fraction_train", "fraction_evaluate"):
            if not 0 <= getattr(self, name) <= 1:
                raise FedQuadError(f"{name} must be from 0 to 1, not {getattr(self, name)!r}")
        self.seed, self.clients = seed, clients
        self._sent = ArrayRecord()
        self._settled = False  # whether the nodes have stopped arriving
        self._selected: list[int] = []  # the nodes of the latest messages, in their order
        self._failure: str | None = None  # why the latest training came to nothing

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """As Flower's, but it raises FedQuadError if training failed in every round."""
        self._settled, self._failure = False, None
        result = super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        )
        if not result.arrays:
            if self._failure:
                raise FedQuadError(f"no node trained in any round ({self._failure})")
            result.arrays = initial_arrays
        return result

    def summary(self) -> None:
        log.info("\t├──> Seed: %d", self.seed)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent, content = arrays, self._content(server_round, arrays, config)
        if self.clients:
            return self.clients.messages(content)
        nodes = self._select(grid, server_round, self.fraction_train, self.min_train_nodes)
        return [Message(content, node, MessageType.TRAIN) for node in nodes]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        if self.clients:
            return self.clients.aggregate(replies)
        contents, self._failure = self._usable(server_round, replies, self._sent)
        if not contents:
            return None, None
        key = self.weighted_by_key
        return mean_arrays(contents, key), self.train_metrics_aggr_fn(contents, key)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        fraction, least = self.fraction_evaluate, self.min_evaluate_nodes
        nodes = self._select(grid, server_round, fraction, least, "evaluation")
        content = self._content(server_round, arrays, config)
        return [Message(content, node, MessageType.EVALUATE) for node in nodes]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents, _ = self._usable(server_round, replies, None)
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _content(self, server_round: int, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        config = ConfigRecord({**config, "server-round": server_round})
        return RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})

    def _select(
        self, grid: Grid, round_: int, fraction: float, least: int, purpose: str = "selection"
    ) -> list[int]:
        """As many nodes as FedAvg takes: the fraction rounded down, and at least `least`."""
        self._selected = []
        if fraction:
            nodes = wait_for_nodes(grid, max(1, least, self.min_available_nodes), not self._settled)
            count = max(1, least, math.floor(share_of(float(fraction), len(nodes))))
            places = draw(self.seed, round_, np.arange(len(nodes)), min(count, len(nodes)), purpose)
            self._settled, self._selected = True, [nodes[place] for place in places]
        return self._selected

    def _usable(
        self, round_: int, replies: Iterable[Message], sent: ArrayRecord | None
    ) -> tuple[list[RecordDict], str | None]:
        """The good replies in their nodes' order, and why the first of the others is left out."""
        places = {node: place for place, node in enumerate(self._selected)}
        ordered = sorted(replies, key=lambda reply: places.get(reply.metadata.src_node_id, -1))
        bad = faults(ordered, self.weighted_by_key, sent)
        reasons = [f"node {ordered[n].metadata.src_node_id}: {why}" for n, why in bad.items()]
        if (silent := len(places) - len(ordered)) > 0:
            reasons.append(f"{silent} of {len(places)} nodes: no answer in time")
        for reason in reasons:
            log.warning("Left out of round %d: %s", round_, reason)
        good = [reply.content for n, reply in enumerate(ordered) if n not in bad]
        return good, reasons[0] if reasons else None
