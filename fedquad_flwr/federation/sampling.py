"""Which clients train in a round, and how the work is shared out."""

import heapq

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.participation import clients_per_round, select
from fedquad_flwr.seeds import generator

MOST_THREADS = 8  # one small network gains little from more


def attending(cfg: Config, sizes: np.ndarray, round_: int) -> tuple[list[int], list[int]]:
    """Of the selected clients, those that stay and those that drop out."""
    selected = np.array(select(cfg, sizes, round_))
    drops = generator(cfg.seed, "dropout", round_).random(len(selected)) < cfg.faults.dropout
    return selected[~drops].tolist(), selected[drops].tolist()


def poisoned(cfg: Config, sizes: np.ndarray) -> set[int]:
    """The clients of `faults.poisoned`, among those that have images. The same in every round."""
    if not cfg.faults.poisoned:
        return set()
    shuffled = generator(cfg.seed, "poisoned").permutation(np.flatnonzero(sizes))
    return set(shuffled[: clients_per_round(cfg.faults.poisoned, len(shuffled))].tolist())


def balanced_groups(clients: list[int], sizes: np.ndarray, count: int) -> list[list[int]]:
    """At most `count` groups of about equal work, each with its largest client first."""
    groups: list[list[int]] = [[] for _ in range(min(count, len(clients)))]
    loads = [(0, number) for number in range(len(groups))]
    for client in sorted(clients, key=lambda client: -sizes[client]):
        load, number = loads[0]
        groups[number].append(client)
        heapq.heapreplace(loads, (load + int(sizes[client]), number))
    return groups


def threads_per_client(cfg: Config, sizes: np.ndarray, cores: int) -> int:
    """One thread a client is the most efficient, until a round waits for its largest client.

    So a client gets the share of the cores that the largest has of a typical round's images.
    """
    rounds = (sizes[select(cfg, sizes, round_)] for round_ in range(1, 21))
    largest = np.mean([each.max() / each.sum() for each in rounds])
    return min(max(1, int(cores * largest + 0.25)), MOST_THREADS)
