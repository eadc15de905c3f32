"""The rules against Flower's and against values worked by hand, alone and in rounds."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from flwr.supercore.task_identity import TaskIdentity

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation import aggregators
from fedquad_flwr.federation.aggregators import Aggregator, Krum, Mean, Median, TrimmedMean
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.tensors import under

PAGE = (Path(__file__).parents[2] / "docs/aggregation.md").read_text()
TEN = ("clients=100", "participation=0.1", "local.epochs=1")


class Halved(Aggregator):
    mergeable = True

    def aggregate(self, updates, images):
        [mean] = updates
        return mean / 2


class Constant(Aggregator):
    def __init__(self, value: float = -100.0, short: bool = False):
        self.value, self.short = value, short

    def aggregate(self, updates, images):
        return torch.full((updates.shape[1] - self.short,), self.value)


@pytest.fixture
def flowers(monkeypatch):
    """What one of Flower's strategies makes of these rows."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)

    def aggregate(strategy, rows, images):
        replies = []
        for node, (row, count) in enumerate(zip(rows, images, strict=True)):
            content = {
                "arrays": ArrayRecord([row.double().numpy()]),
                "metrics": MetricRecord({"num-examples": int(count)}),
            }
            asked = Message(RecordDict(), dst_node_id=node + 2, message_type=MessageType.TRAIN)
            replies.append(Message(RecordDict(content), reply_to=asked))
        [array] = strategy.aggregate_train(1, replies)[0].to_numpy_ndarrays()
        return torch.from_numpy(array).float()

    return aggregate


@pytest.fixture
def exchanges(monkeypatch):
    """Every exchange that has run."""
    seen, run = [], Exchange.run
    monkeypatch.setattr(Exchange, "run", lambda self: seen.append(self) or run(self))
    return seen


def joined(weights):
    return torch.cat([weights["parameters"], weights["buffers"]])


@pytest.mark.parametrize("seed", range(12))
def test_rules_agree_with_flowers_on_random_updates(seed, flowers, monkeypatch):
    monkeypatch.setattr(aggregators, "VALUES_AT_ONCE", 100)  # several blocks of columns
    rng = np.random.default_rng(seed)
    count, faulty = 5 + seed, int(rng.integers((2 + seed) // 2 + 1))
    rows = torch.tensor(rng.normal(size=(count, 67)) * rng.lognormal(size=(count, 1))).float()
    images, select = torch.tensor(rng.integers(1, 99, count)), int(rng.integers(2, 5))
    for ours, theirs in [
        (Mean(), flower.FedAvg()),
        (Median(), flower.FedMedian()),
        (TrimmedMean(), flower.FedTrimmedAvg(beta=0.35)),
        (TrimmedMean(0.125), flower.FedTrimmedAvg(beta=0.125)),
        (Krum(), flower.Krum(num_malicious_nodes=(count - 3) // 2)),
        (
            Krum(faulty, select),
            flower.MultiKrum(num_malicious_nodes=faulty, num_nodes_to_select=select),
        ),
    ]:
        torch.testing.assert_close(ours.aggregate(rows, images), flowers(theirs, rows, images))


@pytest.mark.parametrize("rule", [Median(), TrimmedMean(), Krum()])
def test_defaults_withstand_any_three_of_ten(rule):
    rng = np.random.default_rng(0)
    for _ in range(30):
        rows, bad = torch.tensor(rng.uniform(1, 2, (10, 20))).float(), rng.permutation(10)[:3]
        rows[bad] = float(rng.choice([-3e7, -20, 20, 3e7]))  # they collude, and claim most images
        found = rule.aggregate(rows, torch.tensor([1 + 999 * (c in bad) for c in range(10)]))
        assert found.min() >= 1 and found.max() <= 2


def test_small_rounds_by_hand():
    rows, images = torch.tensor([[9.0, 0], [2, 5], [1, 4]]), torch.tensor([1, 2, 3])
    assert Median().aggregate(rows, images).tolist() == [2, 4]
    assert TrimmedMean().aggregate(rows, images).tolist() == [2, 4]
    assert Median().aggregate(rows[:2], images[:2]).tolist() == [5.5, 2.5]
    assert TrimmedMean().aggregate(rows[:1], images[:1]).tolist() == [9, 0]


def test_krums_tie_goes_to_the_lower_number():
    """Of three, the nearest two always have the same score."""
    for _ in range(20):
        rows, images = (
            torch.randn(3, 1000) * torch.tensor([[50], [1], [1]]),
            torch.tensor([3, 5, 7]),
        )
        assert torch.equal(Krum().aggregate(rows, images), rows[1])
        assert torch.equal(Krum().aggregate(rows.flip(0), images), rows[2])


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("median", flower.FedMedian()),
        ("trimmed_mean", flower.FedTrimmedAvg(beta=0.3)),
    ],
)
def test_a_round_gives_flowers_model(name, theirs, federation, flowers, exchanges):
    played = federation(*TEN, f"aggregator={name}", "faults.poisoned=0.3", rounds=1)
    sent = [under("weights", update) for update in exchanges[-1].updates.values()]
    assert len(sent) == 10 and played.lines[0]["poisoned"]
    expected = flowers(theirs, map(joined, sent), [1] * 10)
    torch.testing.assert_close(joined(played.state.weights), expected, rtol=1e-6, atol=1e-6)


def test_krum_takes_one_honest_model_whole_however_small_the_steps(federation, exchanges):
    """With SGD, BatchNorm's statistics move a hundred times as far as the parameters."""
    played = federation(*TEN, "aggregator=krum", "faults.poisoned=0.25", "local.optimizer=sgd")
    for _ in range(4):
        line, found = played.play(), joined(played.state.weights)
        sent = {c: joined(under("weights", each)) for c, each in exchanges[-1].updates.items()}
        [chosen] = (c for c in sent if torch.allclose(sent[c], found, rtol=1e-6, atol=1e-6))
        assert chosen not in line["poisoned"]


def test_poison_sinks_the_mean_and_not_the_robust_rules(drive, said):
    few = ("clients=10", "participation=1", "partition=iid", "rounds=3", "eval.scores=[head]")
    for name, low, high in [("mean", 0, 15), ("median", 70, 100), ("krum", 70, 100)]:
        run = drive(
            *few,
            "local.epochs=1",
            "local.batch_size=32",
            f"aggregator={name}",
            "faults.poisoned=0.3",
        )
        assert run.summary["status"] == "finished"
        assert low <= run.summary["accuracy"]["head"] <= high, name
        [poisoned] = {tuple(line["poisoned"]) for line in run.lines}
        assert len(poisoned) == 3
        assert (f"{name}, the model is no better than chance" in said.text) == (name == "mean")


def test_a_poisoned_client_sends_its_update_times_minus_ten(federation, exchanges):
    honest = federation(*TEN, "aggregator=median", rounds=1)
    updates, start = exchanges[-1].updates, honest.initial["parameters"]
    [line] = federation(*TEN, "aggregator=median", "faults.poisoned=0.5", rounds=1).lines
    assert 0 < len(line["poisoned"]) < 10
    for client, update in exchanges[-1].updates.items():
        change = updates[client]["weights/parameters"] - start
        factor = -10 if client in line["poisoned"] else 1
        torch.testing.assert_close(update["weights/parameters"] - start, factor * change)
        # The first 64 buffers are means, which start at 0, and the next 64 variances, from 1.
        means, variances = updates[client]["weights/buffers"][:128].split(64)
        expected = torch.cat([factor * means, (1 + factor * (variances - 1)).clamp(min=0)])
        torch.testing.assert_close(update["weights/buffers"][:128], expected)


@pytest.mark.parametrize("rule", ["krum", "trimmed_mean"])
def test_neither_grouping_nor_order_of_arrival_matters(rule, federation):
    settings = (f"aggregator={rule}", "method=scaffold", "server=momentum")
    grouped, apart = federation(*settings, rounds=2), federation(*settings, "runtime.nodes=4")
    exchange = apart.link.exchange
    apart.link.exchange = lambda *given: reversed(list(exchange(*given)))
    lines = [apart.play(), apart.play()]
    torch.testing.assert_close(apart.state.weights, grouped.state.weights, rtol=0, atol=0)
    torch.testing.assert_close(apart.state.shared, grouped.state.shared, rtol=0, atol=0)
    assert [line["bytes"] for line in lines] == [line["bytes"] for line in grouped.lines]


def test_the_servers_optimiser_steps_along_the_rules_update(federation):
    plain = federation("aggregator=median", rounds=1)
    doubled = federation("aggregator=median", "server.lr=2", rounds=1).state.weights
    start, weights = plain.initial["parameters"], plain.state.weights
    torch.testing.assert_close(doubled["parameters"] - start, 2 * (weights["parameters"] - start))
    assert torch.equal(doubled["buffers"], weights["buffers"])


def test_a_mergeable_rule_gets_the_mean_and_no_single_update(federation, exchanges):
    expected = federation("server.lr=0.5", rounds=1).state.weights
    found = federation(f"aggregator={__name__}.Halved", rounds=1).state.weights
    torch.testing.assert_close(found, expected)
    assert not exchanges[-1].updates


def test_no_rule_makes_a_variance_negative(federation):
    played = federation(f"aggregator={__name__}.Constant", rounds=1)
    named = played.replica.named(played.state.weights)
    assert all(each.min() > 0 for name, each in named.items() if name.endswith("running_var"))
    assert played.state.weights["parameters"].max() < -90


def test_krum_skips_a_round_that_dropouts_leave_too_small(federation, said):
    played = federation("aggregator=krum", "faults.dropout=0.4", "local.epochs=1")
    skipped = []
    for _ in range(6):
        before, line = played.state.weights["parameters"], played.play()
        skipped.append(torch.equal(before, played.state.weights["parameters"]))
        assert skipped[-1] == (len(line["clients"]) < 3)
    assert any(skipped) and not all(skipped)
    assert "aggregator=krum skips these 2 updates: it needs 3 or more" in said.text


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("aggregator=mode", "aggregator.*median"),
        ("aggregator=no_such.Rule", "aggregator.*no_such"),
        ("aggregator=pathlib.Path", "aggregator.*subclass"),
        ("aggregator=median +aggregator_settings.trim=0.1", "aggregator_settings.*Median"),
        ("aggregator=trimmed_mean +aggregator_settings.trim=0.5", "aggregator_settings.trim"),
        ("aggregator=krum +aggregator_settings.faulty=0.5", "aggregator_settings.faulty"),
        ("aggregator=krum participation=0.05", "krum cannot take 2 clients a round: it needs 3"),
        ("aggregator=krum +aggregator_settings.faulty=1", "4 clients a round: it needs 5"),
        ("aggregator=krum +aggregator_settings.select=5", "cannot select 5"),
        ("aggregator=median clients=400 participation=1 runtime.memory=1", "median.* GB.*particip"),
        ("aggregator=median method=fedbn", "local layers.*aggregator=median"),
        ("faults.poisoned=1.5", "faults.poisoned"),
    ],
)
def test_refused_at_the_start(overrides, words, federation):
    with pytest.raises(FedQuadError, match=words):
        federation(*overrides.split())


def test_the_mean_needs_no_room_for_updates(federation):
    assert not federation("clients=400", "participation=1", "runtime.memory=1").done


@pytest.mark.parametrize(("setting", "words"), [("short=true", "shape"), ("value=1e9", "diverged")])
def test_a_rules_bad_result_stops_the_run(setting, words, federation):
    with pytest.raises(FedQuadError, match=f"Constant .*{words}"):
        federation(f"aggregator={__name__}.Constant", f"+aggregator_settings.{setting}", rounds=1)


def test_the_pages_aggregator(tmp_path, monkeypatch, federation, exchanges):
    code, line = re.search(r"```python\n(.*?)```\n\n```bash\n(.*?)\n", PAGE, re.DOTALL).groups()
    assert len(code.splitlines()) <= 22
    (tmp_path / "my_rules.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    played = federation(*shlex.split(line)[3:], "model.frozen=true", rounds=1)  # no buffers

    start = played.initial["parameters"]
    changes = [each["weights/parameters"] - start for each in exchanges[-1].updates.values()]
    limit = 0.5 * sorted(each.norm() for each in changes)[1]
    expected = start + sum(each * min(1, limit / each.norm()) for each in changes) / 4
    torch.testing.assert_close(played.state.weights["parameters"], expected)
