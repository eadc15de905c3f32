"""Whole rounds of each method."""

import pytest
import torch

from fedquad_flwr.evaluation.embed import embed

EVERYONE_TWICE = ("clients=4", "participation=1", "local.epochs=1")


def same(one, other):
    return all(torch.equal(one.state.weights[k], other.state.weights[k]) for k in one.state.weights)


@pytest.mark.parametrize(
    ("method", "weight"), [("moon", "mu"), ("fedprox", "mu"), ("fedquad", "beta")]
)
def test_with_weight_zero_it_is_fedavg(federation, method, weight):
    fedavg = federation("method=fedavg", *EVERYONE_TWICE, rounds=2)
    assert same(
        fedavg, federation(f"method={method}", f"method.{weight}=0", *EVERYONE_TWICE, rounds=2)
    )
    assert not same(fedavg, federation(f"method={method}", *EVERYONE_TWICE, rounds=2))


SWITCHED_OFF = {
    "fedtrip": "mu=0",
    "feddecorr": "beta=0",
    "feduv": "uniformity=0 variance=0",
    "fedntd": "beta=0",
    "feddyn": "alpha=0",
    "fedsam": "rho=0",
    "fedlc": "tau=0",
    "fedrs": "alpha=1",
    "metric_learning": "beta=0",
    "scaffold": "terms.control.weight=0",
    "fedrcl": "beta=0 terms.supcon.weight=0",
}


def test_with_its_part_switched_off_each_is_fedavg(federation):
    def run(method, *settings):
        few = ("clients=60", "participation=0.05", "local.epochs=2")
        return federation(f"method={method}", *few, *settings, rounds=2)

    fedavg = run("fedavg")
    for method, off in SWITCHED_OFF.items():
        assert same(fedavg, run(method, *(f"++method.{each}" for each in off.split()))), method
        assert not same(fedavg, run(method)), method
    for method in ("ditto", "ccvr"):  # which add to FedAvg, and change none of its rounds
        assert same(fedavg, run(method)), method


@pytest.mark.parametrize(
    "settings",
    [
        ("method=fedquad",),
        ("method.sampler=offline", "local.augment=flip_crop", "faults.dropout=0.3"),
        ("method=moon", "server=momentum", "local.keep_optimizer=true"),
        ("method=moon", "local.augment=flip", "runtime.precision=fp32"),
        ("method=scaffold", "runtime.threads=2"),
        ("method=fedproc",),
    ],
)
def test_the_seed_alone_decides_the_bits(federation, settings):
    common = (*settings, "clients=20", "participation=0.3", "local.epochs=1")
    one, each = (federation(*common, f"runtime.nodes={nodes}", rounds=3) for nodes in (1, 20))
    assert same(one, each)
    assert [line["loss"] for line in one.lines] == [line["loss"] for line in each.lines]
    assert not same(one, federation(*common, "seed=1", rounds=3))


def test_scaffolds_server_variate_is_the_mean_of_all_clients(federation):
    built = federation("method=scaffold", "clients=20", "participation=0.3", rounds=3)
    sizes = built.population.sizes
    total = sum(state["control"] * int(sizes[c]) for c, state in built.client_states.items())
    torch.testing.assert_close(
        built.state.shared["control"], total / sizes.sum(), atol=1e-6, rtol=1e-4
    )


def test_fedprocs_prototypes_are_class_means_and_respect_the_smallest_count(federation):
    built = federation(
        "method=fedproc", "participation=0.01", "privacy.min_class_count=3", rounds=1
    )
    population, [client] = built.population, built.lines[0]["clients"]
    index, train = population.split.clients[client], population.dataset.train
    replica = built.model(built.state.weights)
    embeddings, labels = embed(replica.network, train.pixels, index), train.labels[index]
    counts = [(labels == label).sum() for label in range(10)]
    assert any(0 < count < 3 for count in counts) and max(counts) >= 3
    for label, prototype in enumerate(built.state.shared["prototypes"]):
        mean = embeddings[labels == label].mean(0) if counts[label] >= 3 else torch.zeros(128)
        torch.testing.assert_close(prototype, mean, atol=1e-3, rtol=1e-3)


def test_empty_clients_are_never_selected(federation):
    built = federation("clients=3000", "participation=0.01", "partition.alpha=0.01", rounds=2)
    assert (built.population.sizes == 0).sum() > 2000
    for line in built.lines:
        assert len(line["clients"]) == 30 and built.population.sizes[line["clients"]].all()


def test_a_round_in_which_all_drop_out_keeps_the_model(federation):
    built = federation("faults.dropout=0.9999", rounds=1)
    assert same(built, federation())
    assert (built.lines[0]["clients"], len(built.lines[0]["dropped"])) == ([], 4)
