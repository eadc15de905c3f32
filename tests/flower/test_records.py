"""Tasks and replies as Flower records, through Flower's own serialisation."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto

from fedquad_flwr.config.compose import compose
from fedquad_flwr.flower import records
from fedquad_flwr.queries.messages import Reply, Task

DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.uint8, torch.bool)
LEAVES = (None, True, 0, -3, 2**70, 0.1, "", "é", "a\nb", "\udcff", [], {}, [1, 2], [1, 0.5], ["x"])


def sent(content):
    proto = recorddict_to_proto(content)
    return recorddict_from_proto(type(proto).FromString(proto.SerializeToString()))


def plain_value(rng, depth=2):
    if not depth or rng.random() < 0.6:
        return rng.choice(LEAVES)
    return {key: plain_value(rng, depth - 1) for key in rng.sample(["a", "b.c", "", "d"], 2)}


def test_any_reply_arrives_as_it_was_sent():
    rng = random.Random(0)
    for _ in range(200):
        shapes = rng.choices([(), (0,), (3,), (2, 0, 2), (4, 5), (300, 70)], k=rng.randint(0, 6))
        tensors = {
            f"t/{n}": (9 * torch.rand(s)).to(rng.choice(DTYPES)) for n, s in enumerate(shapes)
        }
        details = {name: plain_value(rng) for name in "abc"}
        got = records.decode_reply(sent(records.encode_reply(Reply(details, tensors))))
        assert got.error is None and got.tensors.keys() == tensors.keys()
        assert repr(sorted(got.details.items())) == repr(sorted(details.items()))  # types too
        torch.testing.assert_close(got.tensors, tensors, rtol=0, atol=0)


def test_a_reply_is_a_few_arrays_that_numpy_reads_and_its_numbers_are_metrics():
    tensors = {f"state/{n}": torch.full((3,), float(n)) for n in range(500)}
    tensors |= {"update": torch.rand(100_000), "counts": torch.arange(4)}
    content = sent(records.encode_reply(Reply({"outcomes": [7, 9], "seconds": 0.5}, tensors)))
    assert len(content["arrays"].to_numpy_ndarrays()) == 3
    assert np.array_equal(content["arrays"]["update"].numpy(), tensors["update"])
    assert dict(content.metric_records["metrics"]) == {"outcomes": [7, 9], "seconds": 0.5}


def test_a_task_has_the_common_settings_and_arrays_and_its_own():
    cfg = compose(["method=moon", "local.epochs=3", "output=/private"])
    own = replace(cfg, runtime=replace(cfg.runtime, threads=5))
    common, index = {"weights": torch.rand(4)}, {"index/3": torch.arange(2)}
    content = records.encode_task(Task("train", own, tensors=common | index), cfg, common)
    content["arrays"] = records.encode_arrays(common)
    content["config"] = records.encode_config(cfg, None)
    assert content["config"]["settings.local.epochs"] == 3
    assert len(content["task-arrays"]) == 1 and "/private" not in repr(content)
    task = records.decode_task(sent(content))
    assert task.cfg == replace(own, output=None)
    torch.testing.assert_close(task.tensors, common | index, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage",
    [
        {"reply": ConfigRecord()},
        {"reply": ConfigRecord({"details": 3, "details.a": 1})},
        {"reply": ConfigRecord({"details": b"[" * 10**5})},
        {"arrays": ArrayRecord()},
        {"arrays": ArrayRecord({"small-float32": Array(np.zeros(5, np.float32))})},
        {"arrays": ArrayRecord({"small-float32": Array(np.array(["a", "b"]))})},
        {"arrays": ArrayRecord({"small-float32": Array("float32", (2,), "numpy.ndarray", b"")})},
    ],
)
def test_a_damaged_reply_is_an_error_reply(damage):
    content = records.encode_reply(Reply({}, {"update": torch.zeros(2)}))
    assert records.decode_reply(RecordDict({**content, **damage})).error == "its reply is malformed"


def test_tasks_with_the_same_tensors_share_their_arrays_and_others_do_not():
    cfg, packer, model = compose([]), records.Packer(), torch.rand(5)
    given = [{"w": model}, {"w": model}, {"w": model + 1}, {"v": model}, {"v": model, "w": model}]
    contents = [records.encode_task(Task("score", cfg, tensors=t), cfg, (), packer) for t in given]
    assert contents[0]["task-arrays"] is contents[1]["task-arrays"]
    for content, tensors in zip(contents, given, strict=True):
        content["config"] = records.encode_config(cfg, None)
        torch.testing.assert_close(records.decode_task(sent(content)).tensors, tensors)
