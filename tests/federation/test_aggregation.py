import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedquad_flwr.config.schema import ServerConfig
from fedquad_flwr.federation.server_optimizer import server_step
from fedquad_flwr.queries.messages import BadReply
from fedquad_flwr.queries.sums import WeightedSum


def updates(seed, count=12):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, 300)) * 10.0 ** rng.integers(-4, 4, 300)
    return [{"w": torch.tensor(row).float()} for row in values], rng.integers(
        1, 5000, count
    ).tolist()


def summed(tensors, sizes, planned):
    total = WeightedSum(planned)
    for update, size in zip(tensors, sizes, strict=True):
        total.add(update, size)
    return total


@pytest.mark.parametrize("seed", range(5))
def test_bits_depend_on_neither_order_nor_grouping(seed):
    tensors, sizes = updates(seed)
    total = WeightedSum(sum(sizes))
    for group in np.split(np.random.default_rng(seed).permutation(12), [1, 5]):
        part = summed([tensors[i] for i in group], [sizes[i] for i in group], sum(sizes))
        total.merge(part.partial(), part.images)
    assert torch.equal(total.mean()["w"], summed(tensors, sizes, sum(sizes)).mean()["w"])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_bad_update_leaves_the_sum_as_it_was(bad):
    total = summed([{"a": torch.ones(2), "w": torch.ones(2)}], [1], 2)
    for update in (torch.tensor([1.0, bad]), torch.ones(3)):
        with pytest.raises(BadReply):
            total.add({"a": torch.zeros(2), "w": update}, 1)
    assert total.mean()["a"].tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_many_at_once_give_the_bits_of_one_by_one(seed):
    tensors, sizes = updates(seed)
    total = WeightedSum(sum(sizes))
    assert total.add_at_once(list(zip(tensors, sizes, strict=True)))
    assert torch.equal(total.partial()["w"], summed(tensors, sizes, sum(sizes)).partial()["w"])
    assert total.images == sum(sizes)


@pytest.mark.parametrize(
    "odd", [torch.tensor([1, torch.nan]), torch.tensor([-1e30, 1]), torch.ones(3), torch.arange(2)]
)
def test_one_bad_update_among_many_adds_none_of_them(odd):
    total, good = WeightedSum(2), {"a": torch.ones(2), "w": torch.ones(2)}
    assert not total.add_at_once([(good, 1), (good | {"w": odd}, 1)])
    assert (total.partial(), total.images) == ({}, 0)


class Arrival:
    """What Flower's strategies read of a reply."""

    def __init__(self, tensors, images):
        metrics = MetricRecord({"num-examples": images})
        self.content = RecordDict({"arrays": ArrayRecord(tensors), "metrics": metrics})

    def has_error(self):
        return False


@pytest.mark.parametrize("failing", [0, 1])
def test_a_round_is_flowers_fedavg_of_those_who_deliver(federation, failing):
    built = federation("runtime.nodes=40")
    handle, arrivals, seen = built.link._handle, [], []

    def record(task):
        reply = handle(task)
        seen.append(task)
        if len(seen) <= failing:
            reply.error = "gone"
        else:
            weights = {
                kind: reply.tensors[f"update/weights/{kind}"] for kind in built.state.weights
            }
            arrivals.append(Arrival(weights, len(task.tensors[f"index/{task.clients[0]}"])))
        return reply

    built.link._handle = record
    line = built.play()
    theirs = FedAvg().aggregate_train(1, arrivals)[0].to_torch_state_dict()
    theirs["counters"] = theirs["counters"].round()
    torch.testing.assert_close(built.state.weights, dict(theirs), atol=1e-7, rtol=1e-6)
    assert len(line["clients"]) == 4 - failing and len(line["missing"]) == failing


def test_server_momentum_is_sgd_on_the_change():
    cfg, state, ours = ServerConfig("momentum", 0.7, 0.9), {}, torch.zeros(300)
    theirs = torch.zeros(300, requires_grad=True)
    optimizer = torch.optim.SGD([theirs], 0.7, 0.9)
    for update in updates(0, 4)[0]:
        ours = server_step(cfg, ours, update["w"], state)
        theirs.grad = theirs.detach() - update["w"]
        optimizer.step()
    torch.testing.assert_close(ours, theirs.detach(), rtol=1e-4, atol=1e-6)


def test_fedadam_by_hand():
    cfg, state = ServerConfig("adam", 0.1, 0.9, 0.99, 0.001), {}
    first = server_step(cfg, torch.tensor([1.0]), torch.tensor([3.0]), state)
    assert first.item() == pytest.approx(1 + 0.1 * 0.2 / (0.2 + 0.001))
    second = server_step(cfg, first, first - 1, state)
    assert second.item() == pytest.approx(first.item() + 0.1 * 0.08 / (0.0496**0.5 + 0.001))


@pytest.mark.parametrize("server", ["momentum", "adam"])
def test_no_server_optimiser_touches_batchnorm(federation, server):
    plain = federation(rounds=1).state.weights
    other = federation(f"server={server}", "server.lr=0.5", rounds=1).state.weights
    assert not torch.equal(plain["parameters"], other["parameters"])
    assert torch.equal(plain["buffers"], other["buffers"])
    assert torch.equal(other["counters"], plain["counters"].round())
