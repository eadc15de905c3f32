"""A term's own module, its hook after a step, and its views."""

import numpy as np
import pytest
import torch
from torch import nn

from fedquad_flwr.methods import Term, View
from fedquad_flwr.runs.model_file import load_model, save_model

SEEN = []
OWN = "+method.terms.own.type=test_term_seams.Own"


class Own(Term):
    views = {"plain": View("none"), "other": View("strong", embedded=False)}  # noqa: RUF012

    def build(self, network):
        return nn.Linear(network.spec.embedding, 3)

    def begin(self, visit):
        self.visit, self.teacher = visit, visit.replica_of(visit.received)

    def loss(self, step):
        images = self.visit.store.pixels[self.visit.index[step.positions.numpy()]]
        plain, other = step.views["plain"], step.views["other"]
        assert np.array_equal(plain.pixels, images)
        assert other.pixels.shape == images.shape
        assert not np.array_equal(other.pixels, images)
        assert (plain.logits.shape, len(other.embeddings)) == (step.logits.shape, 0)
        return self.module(plain.embeddings).square().mean()

    def after_step(self, parameters):
        self.teacher.flat["parameters"].copy_(parameters)

    def end(self, visit):
        taught = self.teacher.network.terms["own"].weight
        SEEN.append(taught.equal(self.module.weight) and taught is not self.module.weight)


@pytest.mark.parametrize(
    "more", [(), ("model.readout=mirrored",), ("+method.parameters.local=[terms.own]",)]
)
def test_a_terms_module_is_trained_and_stays_out_of_the_model_file(federation, tmp_path, more):
    SEEN.clear()
    plain, run = federation("method=fedavg"), federation("method=fedavg", OWN, *more, rounds=2)
    local = any("local" in each for each in more)
    extra = len(run.state.weights["parameters"]) - len(plain.state.weights["parameters"])
    assert extra == (0 if local else 129 * 3)
    assert [not local] * 8 == SEEN  # a teacher follows the shared parameters alone
    if not local:
        assert not run.state.weights["parameters"][-extra:].equal(
            run.initial["parameters"][-extra:]
        )
    final = run.final_model()
    save_model(tmp_path / "model", final.network, final.centres, "fp32")
    stored = load_model(tmp_path / "model")[0]
    assert stored.state_dict().keys() == plain.replica.network.state_dict().keys()
    assert torch.equal(stored.head.weight, final.network.head.weight)
