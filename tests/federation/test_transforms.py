"""Transforms against plain loops, and what they do to a round."""

import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from fedquad_flwr.client.encoding import RESIDUAL, Decoder, encode
from fedquad_flwr.client.transforms import Quantise, TopK, Transform
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.queries.messages import BadReply
from fedquad_flwr.tensors import nest, size_in_bytes

PAGE = (Path(__file__).parents[2] / "docs/aggregation.md").read_text()
BOTH = "transforms=[top_k,quantise]"


class Clip(Transform):
    def encode(self, values, rng):
        return {"values": values.clamp(-1, 1)}


class Noise(Transform):
    def encode(self, values, rng):
        return {"values": values + torch.from_numpy(rng.normal(0, 1e-3, len(values))).float()}


class Positives(Transform):
    def encode(self, values, rng):
        return {"values": values[values > 0]}


class Doubles(Transform):
    def encode(self, values, rng):
        return {"values": values.double()}


def there_and_back(chain, values, residual=None):
    sent, _, lost = encode(chain, values, np.random.default_rng(0), residual)
    decoded = Decoder(chain, torch.zeros(len(values)))(nest("encoded", sent))
    return decoded["weights/parameters"], sent, lost


@pytest.mark.parametrize("seed", range(20))
def test_top_k_keeps_the_largest_and_of_equals_the_first(seed):
    rng = np.random.default_rng(seed)
    size, percent = int(rng.integers(1, 700)), int(rng.choice([1, 2, 7, 50, 100]))
    values, count = rng.integers(-9, 10, size).tolist(), -(-size * percent // 100)
    kept = set(sorted(range(size), key=lambda at: -abs(values[at]))[:count])
    found, sent, _ = there_and_back([TopK(percent / 100)], torch.tensor(values).float())
    assert found.tolist() == [value * (at in kept) for at, value in enumerate(values)]
    assert size_in_bytes(sent) <= 4 * count + min(4 * count + 1, math.ceil(size / 8))


@pytest.mark.parametrize("size", [1, 255, 256, 257, 1000])
@pytest.mark.parametrize("scale", [0, 1e-44, 1e-3, 1e7])
def test_quantising_is_off_by_half_a_step_of_the_block_at_most(size, scale):
    values = scale * torch.randn(size) * 0.01 ** (torch.arange(size) // 256)
    found, sent, _ = there_and_back([Quantise()], values)
    for block, restored in zip(values.split(256), found.split(256), strict=True):
        assert (restored - block).abs().max() <= block.abs().max() / 253.9 + 1e-37
    assert size_in_bytes(sent) == size + 4 * math.ceil(size / 256)


def test_error_feedback_loses_nothing_and_does_not_undo_an_earlier_clip():
    chain, updates = [Clip(), TopK(0.1), Quantise()], torch.randn(30, 500)
    arrived, residual = 0, None
    for update in updates:
        decoded, _, residual = there_and_back(chain, update, residual)
        arrived += decoded
    torch.testing.assert_close(arrived + residual, updates.clamp(-1, 1).sum(0))


@pytest.mark.parametrize(
    ("keep", "name", "spoil"),
    [
        (0.02, "0/indices", lambda t: t + 1000),
        (0.02, "0/indices", lambda t: t - 1000),
        (0.02, "0/indices", lambda t: t * 0),
        (0.02, "0/indices", lambda t: t.long()),
        (0.5, "0/mask", lambda t: t | 1),
        (0.5, "0/mask", lambda t: t * 0),
        (0.5, "0/mask", lambda _: torch.tensor([0] * 62 + [15] + [255] * 62 + [1]).byte()),
        (0.5, "1/values", lambda t: t[1:]),
        (0.5, "1/scales", lambda t: t.double()),
    ],
)
def test_the_server_refuses_what_no_client_could_have_sent(keep, name, spoil):
    chain = [TopK(keep), Quantise()]
    _, sent, _ = there_and_back(chain, torch.randn(1001))
    with pytest.raises(BadReply):
        Decoder(chain, torch.zeros(1001))(nest("encoded", sent | {name: spoil(sent[name])}))


def test_replies_are_compact_and_counted_as_they_are(federation):
    plain, played, replies = federation(rounds=1), federation(BOTH), []
    exchange = played.link.exchange
    played.link.exchange = lambda *given: (replies.append(x[1]) or x for x in exchange(*given))
    line = played.play()
    sent = {k: t for reply in replies for k, t in reply.tensors.items() if "/state/" not in k}
    assert line["bytes"]["up"] == size_in_bytes(sent) <= plain.lines[0]["bytes"]["up"] / 4
    assert played.play()["bytes"]["down"] == plain.lines[0]["bytes"]["down"]


def test_the_model_and_the_residuals_add_up_to_the_plain_round(federation):
    plain = federation(rounds=1).state.weights
    played = federation(BOTH, "+transform_settings.keep=0.1", rounds=1)
    sizes, [line] = played.population.sizes, played.lines
    lost = sum(int(sizes[c]) * played.client_states[c][RESIDUAL] for c in line["clients"])
    assert lost.abs().max() / line["images"] > 1e-4
    restored = played.state.weights["parameters"] + lost / line["images"]
    torch.testing.assert_close(restored, plain["parameters"], rtol=0, atol=1e-6)
    assert torch.equal(played.state.weights["buffers"], plain["buffers"])


def test_a_client_that_comes_again_sends_what_it_held_back(federation):
    settings = (BOTH, "clients=2", "participation=1", "local.epochs=1", "data.test_fraction=0.9")
    fed = federation(*settings, rounds=1)
    unfed = federation(*settings, "+transform_settings.error_feedback=false", rounds=1)
    torch.testing.assert_close(fed.state.weights, unfed.state.weights, rtol=0, atol=0)
    assert not unfed.client_states

    def total(played):
        sizes, states = played.population.sizes, played.client_states
        return sum(int(sizes[c]) * states[c][RESIDUAL] for c in states) / int(sizes.sum())

    held, plain = total(fed), federation(*settings[1:])
    plain.state.weights, plain.state.round = fed.state.weights, 1
    fed.play(), plain.play()
    found = fed.state.weights["parameters"] + total(fed) - held
    torch.testing.assert_close(found, plain.state.weights["parameters"], rtol=0, atol=1e-6)


def test_a_resumed_run_has_the_bits_of_an_unbroken_one_however_it_is_grouped(drive):
    settings = (f"transforms=[{__name__}.Noise,top_k,quantise]", "aggregator=median", "clients=4")
    settings += ("participation=0.75", "data.test_fraction=0.9", "eval.scores=[head]")
    first = drive(*settings, "rounds=1", "runtime.nodes=3")
    assert drive(f"resume={first.path}", "rounds=2").model == drive(*settings).model


def test_a_diverged_update_is_not_hidden_by_its_encoding(federation):
    with pytest.raises(FedQuadError, match="its parameters diverged"):
        federation(BOTH, "local.lr=1e30", rounds=1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("transforms=[zip]", "transforms.*top_k"),
        ("transforms=[quantise,top_k]", "TopK cannot follow Quantise"),
        ("transforms=[top_k] +transform_settings.keep=0", "transform_settings.keep"),
        ("transforms=[top_k] +transform_settings.error_feedback=maybe", "error_feedback"),
        ("transforms=[quantise] +transform_settings.keep=0.5", "keep would have no effect"),
        (f"transforms=[{__name__}.Positives]", "Positives|must not depend on the values"),
        (f"transforms=[{__name__}.Doubles]", "Doubles must decode to .* fp32"),
    ],
)
def test_refused_at_the_start(overrides, words, federation):
    with pytest.raises(FedQuadError, match=words):
        federation(*overrides.split())


def test_the_pages_transform(tmp_path, monkeypatch, federation):
    code, line = re.findall(r"```python\n(.*?)```\n\n```bash\n(.*?)\n", PAGE, re.DOTALL)[1]
    (tmp_path / "my_transforms.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    [line] = federation(*shlex.split(line)[3:], rounds=1).lines
    share = (0.25 * 2 + 1 / 8) / 4  # a quarter of the values in two bytes, and a bit for each
    assert line["bytes"]["up"] / line["bytes"]["down"] == pytest.approx(share, abs=0.003)
