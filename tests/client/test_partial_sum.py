"""A group's reply. On a GPU its answers wait to be added together, which the CPU can rehearse."""

from contextlib import nullcontext

import pytest
import torch

from fedquad_flwr.client import partial_sum
from fedquad_flwr.config.schema import Config, RuntimeConfig
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.respond import Answer


@pytest.mark.parametrize("bad", [None, 2])
def test_answers_that_wait_for_the_streams_give_the_same_reply(monkeypatch, bad):
    waits, rows = [], torch.randn(4, 50)
    monkeypatch.setattr(partial_sum, "after_all_streams", lambda: nullcontext(waits.append(1)))
    if bad:
        rows[bad, 7] = torch.nan

    def reply(device):
        cfg = Config(runtime=RuntimeConfig(device=device))
        total = partial_sum.PartialSum(
            Task("train", cfg, None, 1, [0, 1, 2, 3], {"planned": 10}), str
        )
        for client, row in enumerate(rows):
            total.add(client, Answer({"w": row}, None, {"kept": row[:2]}, client + 1))
        assert not waits
        return total.reply()

    one_by_one, together = reply("cpu"), reply("cuda")
    assert len(waits) == 1 and together.details == one_by_one.details
    torch.testing.assert_close(together.tensors, one_by_one.tensors, rtol=0, atol=0)
    good = [client for client in range(4) if client != bad]
    assert [c for c, images in enumerate(together.details["outcomes"]) if images == c + 1] == good
    expected = sum(rows[client] * (client + 1) / 10 for client in good)
    torch.testing.assert_close((together.tensors["update/w"] / 2**36).float(), expected)
