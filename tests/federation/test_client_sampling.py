from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import chisquare

from fedquad_flwr.config.schema import Config, FaultsConfig
from fedquad_flwr.federation import sampling
from fedquad_flwr.participation import select


@pytest.mark.parametrize(
    ("fraction", "clients", "count"), [(0.07, 100, 7), (0.29, 100, 29), (0.001, 10, 1), (1.0, 9, 9)]
)
def test_clients_per_round(fraction, clients, count):
    assert len(select(Config(participation=fraction), np.ones(clients), 1)) == count


def test_every_set_of_clients_with_images_is_as_likely():
    sizes, cfg = np.array([900, 0, 1, 5, 0, 30, 2, 7]), Config(participation=0.25)
    seen = Counter(tuple(select(cfg, sizes, round_)) for round_ in range(4000))
    assert set(seen) == set(combinations([0, 2, 3, 5, 6, 7], 2))
    assert chisquare(list(seen.values())).pvalue > 0.01


def test_the_draw_follows_the_seed_and_the_round():
    def draw(seed, round_):
        return select(Config(participation=0.01, seed=seed), np.ones(2000), round_)

    assert draw(0, 1) == draw(0, 1)
    assert len({tuple(draw(seed, round_)) for seed in range(3) for round_ in range(3)}) == 9


def test_clients_drop_out_at_the_rate():
    cfg = Config(faults=FaultsConfig(dropout=0.3))
    dropped = [sampling.attending(cfg, np.ones(50), round_)[1] for round_ in range(200)]
    assert sum(map(len, dropped)) / 10_000 == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_groups_hold_every_client_and_differ_by_less_than_one(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 1000, 60)
    clients = rng.permutation(60)[:25].tolist()
    groups = sampling.balanced_groups(clients, sizes, int(rng.integers(1, 9)))
    assert sorted(client for group in groups for client in group) == sorted(clients)
    assert np.ptp([sizes[group].sum() for group in groups]) <= sizes[clients].max()


@pytest.mark.parametrize(
    ("sizes", "cores", "threads"), [([25] * 20, 2, 1), ([5000, 500], 2, 2), ([100] * 4, 16, 4)]
)
def test_a_client_that_a_round_waits_for_gets_more_threads(sizes, cores, threads):
    assert sampling.threads_per_client(Config(), np.array(sizes), cores) == threads
