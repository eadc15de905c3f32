"""FedQuadStrategy in a Flower user's own app."""

import os
import pickle
import random
import re
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Result
from flwr.supercore.task_identity import TaskIdentity

from fedquad_flwr.config.compose import compose
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower import FedQuadStrategy
from fedquad_flwr.flower.mean import weighted_mean
from fedquad_flwr.flower.records import decode_task, encode_reply
from fedquad_flwr.flower.transport import Transport
from fedquad_flwr.participation import select
from fedquad_flwr.queries.messages import Reply, Task


@pytest.fixture(autouse=True)
def inside_a_server_app(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr("fedquad_flwr.flower.nodes.POLL_SECONDS", 0)


class Grid:
    """Nodes with random ids. One registers at every fifth look, and replies come in any order."""

    def __init__(self, size, client):
        self.ids, self.client, self.looks = random.sample(range(2, 10**9), size), client, 0
        self.asked = {"train": [], "evaluate": []}

    def get_node_ids(self):
        self.looks += 1
        return set(self.ids[: self.looks // 5])

    def get_nodes(self):
        return [
            SimpleNamespace(node_id=each, name="", registered_at=f"{self.ids.index(each):06}")
            for each in self.get_node_ids()
        ]

    def send_and_receive(self, messages, timeout):
        partitions = [self.ids.index(each.metadata.dst_node_id) for each in messages]
        if messages:
            self.asked[messages[0].metadata.message_type].append(partitions)
        answers = zip(map(self.client, partitions, messages), messages, strict=True)
        replies = [Message(answer, reply_to=message) for answer, message in answers if answer]
        return random.sample(replies, len(replies))


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(each)) for name, each in arrays.items()})


def answer(arrays, weight, **metrics):
    metrics = MetricRecord({"num-examples": weight, **metrics})
    return RecordDict({"arrays": arrays, "metrics": metrics})


def adds_its_number(partition, message):
    w = message.content["arrays"]["w"].numpy()
    return answer(record(w=w + partition), partition + 1, loss=partition)


def test_the_docs_app_on_real_flower_and_ray(tmp_path, command):
    page = (Path(__file__).parents[2] / "docs/flower.md").read_text()
    [app] = (each for each in re.findall("```python\n(.*?)```", page, re.S) if "ServerApp" in each)
    (tmp_path / "app.py").write_text(app)
    spy = Path(__file__).with_name("stock_app_spy.py")
    code, log = command(
        sys.executable, spy, "app.py", cwd=tmp_path, env=os.environ | {"RAY_ADDRESS": "local"}
    )
    assert code == 0, log
    rounds = pickle.loads((tmp_path / "rounds.pickle").read_bytes())
    models = [sent for sent, _ in rounds[1:]] + [ArrayRecord(torch.load(tmp_path / "model.pt"))]
    cfg = compose(["clients=8", "participation=0.5", "seed=7"])
    assert [sorted(got) for _, got in rounds] == [select(cfg, np.ones(8), n) for n in (1, 2, 3)]
    for number, ((sent, replies), model) in enumerate(zip(rounds, models, strict=True), 1):
        flowers, _ = FedAvg().aggregate_train(number, list(replies.values()))
        assert list(model) == list(sent) and model["0.num_batches_tracked"].numpy() == number
        for name, array in model.items():
            rows = [each.content["arrays"][name].numpy() for each in replies.values()]
            mean = np.average(np.float64(rows), 0, [10 + partition for partition in replies])
            assert array.dtype == sent[name].dtype
            np.testing.assert_allclose(array.numpy(), mean, rtol=2**-24)
            np.testing.assert_allclose(array.numpy(), flowers[name].numpy(), rtol=1e-5, atol=1e-7)
            assert not np.array_equal(array.numpy(), sent[name].numpy())


def test_the_seed_decides_the_partitions_and_the_bits():
    def run(seed):
        grid = Grid(20, adds_its_number)
        strategy = FedQuadStrategy(fraction_train=0.3, fraction_evaluate=0.01, seed=seed)
        result = strategy.start(grid, record(w=np.float32([0.1, 7])), 4)
        return grid.asked, result.arrays["w"].data, repr(result)

    asked, *_ = first = run(1)
    assert run(1) == first and run(2)[0] != asked
    assert len({frozenset(each) for each in asked["train"]}) == 4
    assert {len(set(each)) for each in asked["train"]} == {6}
    assert {len(set(each)) for each in asked["evaluate"]} == {2}  # FedAvg's min_evaluate_nodes


def test_with_every_argument_it_agrees_with_fedavg():
    def client(partition, message):
        w, config = message.content["model"]["w"].numpy(), message.content["options"]
        step = config["step"] * config["server-round"] * partition
        metrics = MetricRecord({"n": partition + 0.5, "sum": w.sum().item(), "pair": [step, 1.0]})
        return RecordDict({"any": record(w=w + step), "name": metrics})

    def run(kind):
        keys = {"weighted_by_key": "n", "arrayrecord_key": "model", "configrecord_key": "options"}
        grid, train, evaluate = Grid(5, client), *(ConfigRecord({"step": s}) for s in (0.5, 3.0))
        grid.looks = 100
        strategy = kind(
            1.0, 1.0, **keys, evaluate_metrics_aggr_fn=lambda got, _: MetricRecord({"n": len(got)})
        )
        score = lambda n, arrays: MetricRecord({"w": arrays["w"].numpy().tolist()})  # noqa: E731
        return strategy.start(grid, record(w=[1.0, -2.0]), 2, 60, train, evaluate, score)

    ours, flowers = run(FedQuadStrategy), run(FedAvg)
    assert isinstance(ours, Result) and ours.arrays["w"].numpy()[0] == pytest.approx(1 + 1.5 * 2.8)
    for name in vars(flowers).keys() - {"arrays"}:
        mine, theirs = getattr(ours, name), getattr(flowers, name)
        assert mine.keys() == theirs.keys() >= {1, 2}
        for number, metrics in theirs.items():
            assert dict(mine[number]) == {key: pytest.approx(v) for key, v in metrics.items()}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Error(2, "out of \x1b memory"), "out of memory"),
        (None, "1 of 3 nodes: no answer in time"),
        (answer(record(w=[np.nan]), 1), "'w' is unreadable, or not finite"),
        (answer(record(w=["text"]), 1), "'w' is unreadable"),
        (answer(record(w=[1.0, 2.0]), 1), "'w' is missing, extra or of another shape"),
        (answer(record(w=[9.0], v=[1.0]), 1), "'v' is missing, extra"),
        (answer(record(w=[9.0]), 0), "num-examples is 0"),
        (answer(record(w=[9.0]), float("inf")), "num-examples is inf"),
        (RecordDict({"arrays": record(w=[9.0])}), "weighted_by_key 'num-examples'"),
        (answer(record(), 1), "needs one ArrayRecord"),
    ],
)
def test_a_bad_reply_is_left_out_and_named(bad, words, caplog):
    grid = Grid(3, lambda n, message: bad if n == 0 else adds_its_number(n, message))
    result = FedQuadStrategy(fraction_evaluate=0).start(grid, record(w=[0.0]), 1)
    assert result.arrays["w"].numpy() == pytest.approx([(2 * 1 + 3 * 2) / 5])
    assert words in caplog.text


def test_a_failed_round_keeps_the_model_and_a_failed_run_raises():
    def failing(*rounds):
        def client(partition, message):
            fails = message.content["config"]["server-round"] in rounds
            return Error(2, "no data") if fails else adds_its_number(partition, message)

        return FedQuadStrategy().start(Grid(2, client), record(w=[0.0]), 3)

    result = failing(1, 3)
    assert result.arrays["w"].numpy() == pytest.approx([2 / 3])
    assert list(result.train_metrics_clientapp) == list(result.evaluate_metrics_clientapp) == [2]
    with pytest.raises(FedQuadError, match=r"no node trained in any round .*no data"):
        failing(1, 2, 3)


def test_a_mask_of_infinities_and_a_metric_that_only_some_report():
    def client(partition, message):
        mask = message.content["arrays"]["mask"].numpy() + partition
        return answer(record(mask=mask), 1, **({"rare": partition} if partition else {}))

    result = FedQuadStrategy().start(Grid(3, client), record(mask=[-np.inf, 0]), 1)
    assert result.arrays["mask"].numpy().tolist() == [-np.inf, 1]
    assert dict(result.train_metrics_clientapp[1]) == {"rare": 1.5}


def test_a_run_sends_what_the_strategy_is_given_and_takes_what_it_returns(monkeypatch):
    class Altered(FedQuadStrategy):
        def configure_train(self, server_round, arrays, config, grid):
            config["settings.local.epochs"] = 9
            tripled = record(w=3 * arrays["w"].numpy())
            return super().configure_train(server_round, tripled, config, grid)

        def aggregate_train(self, server_round, replies):
            mean, metrics = super().aggregate_train(server_round, replies)
            return record(w=-mean["w"].numpy()), metrics

    def push(messages):
        [message] = messages
        message.metadata.__dict__["_message_id"], task = "id", decode_task(message.content)
        reply = Reply({}, {"w": task.tensors["w"] + task.cfg.local.epochs})
        replies.append(Message(encode_reply(reply), reply_to=message))
        return ["id"]

    monkeypatch.setattr("fedquad_flwr.flower.transport.FedQuadStrategy", Altered)
    cfg, common, replies, folded = compose([]), {"w": torch.tensor([2.0])}, [], {}
    round_ = SimpleNamespace(
        cfg=cfg, round=1, timeout=None, common=common,
        plan=lambda: [Task("train", cfg, tensors=dict(common), node=5)],
        fold=lambda task, reply: folded.update(reply.tensors), finish=lambda: folded,
    )  # fmt: skip
    grid = SimpleNamespace(push_messages=push, pull_messages=lambda ids: replies)
    assert Transport(grid, None).play(round_) == {"w": -(3 * 2 + 9)}


@pytest.mark.parametrize("bad", [{"seed": -1}, {"seed": None}, {"fraction_train": 10}])
def test_impossible_arguments_are_refused(bad):
    with pytest.raises(FedQuadError, match=f"{next(iter(bad))} must be"):
        FedQuadStrategy(**bad)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"])
def test_the_mean_against_exact_fractions_in_any_order(dtype):
    rng, floating = np.random.default_rng(0), dtype[0] == "f"
    for _ in range(30):
        count, shape = rng.integers(1, 9), [(), (0,), (2, 3)][rng.integers(3)]
        if floating:
            most = np.finfo(dtype).maxexp - 3
            rows = np.ldexp(rng.uniform(-4, 4, (count, *shape)), rng.integers(-most, most, shape))
        else:
            rows = rng.integers(-(2**40), 2**40, (count, *shape)) % (2 if dtype == "?" else 2**41)
        rows = [np.asarray(row).astype(dtype) for row in rows]
        weights = rng.choice([1, 3, 0.25, 1e-3, 5e4, 10**9], count).tolist()
        mean = weighted_mean(rows, weights)
        assert (mean.dtype, mean.shape) == (dtype, shape)
        assert mean.tobytes() == weighted_mean(rows[::-1], weights[::-1]).tobytes()
        for at in np.ndindex(shape):
            values, shares = [Fraction(row[at].item()) for row in rows], [*map(Fraction, weights)]
            exact = sum(map(Fraction.__mul__, values, shares)) / sum(shares)
            rounding = Fraction(abs(np.spacing(mean[at]).item()) if floating else 1) / 2
            assert (
                abs(Fraction(mean[at].item()) - exact) <= rounding + max(map(abs, values)) / 2**51
            )


def test_values_on_which_all_agree_keep_their_bits():
    for value in (np.int64([2**63 - 1, -(2**63), 2**53 + 1]), np.array([0.1, 1.7e308, 5e-324, 1j])):
        assert weighted_mean([value] * 3, [1, 5, 7]).tobytes() == value.tobytes()
