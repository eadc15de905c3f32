"""Each file under conf/method: at real sites, and in a simulation that is stopped and resumed."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load
from site_images import simulate

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.server import Server
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.runs.jobs import place_run
from fedquad_flwr.simulation.worker import SimulatedWorker

ROOT = Path(__file__).parents[2]
METHODS = sorted(path.stem for path in (ROOT / "conf/method").glob("*.yaml"))
# These keep and report nothing, or other tests run them at sites, so only `-m slow` has them.
PLAIN = {
    *("fedavg", "fedquad", "fedquad_plus", "fedquad_pretrained", "fedquad_no_ce", "triplet"),
    *("quadruplet", "supcon", "fedprox", "fedrcl", "moon", "scaffold", "fedproc", "fedper"),
    *("fedbn", "feddecorr", "feduv", "fedlc", "fedrs", "fedntd", "fedsam", "fedmetric"),
    *("fedsimclr", "fedmoco", "fedquad_semi"),
}
SIMULATED_ONLY = {"fedpcl": "each client's own class means", "ccvr": "such as its covariance"}
QUICK = (
    "rounds=3 local.epochs=1 model.backbone=cnn data.size=8 runtime.precision=fp32 "
    "eval.untrained=false eval.every=0 eval.scores=[head] "
)


class Stopped(Exception):
    pass


def test_the_docs_list_each_method_once():
    page = (ROOT / "docs/methods.md").read_text().split("## All the methods")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page, re.MULTILINE))
    assert sorted(rows) == METHODS and page.count("\n| `") == len(METHODS) + 1
    assert {name for name, marks in rows.items() if "simulation" in marks} == set(SIMULATED_ONLY)


def stopped_and_resumed(root, output, overrides, monkeypatch):
    play = Server.play

    def two_rounds(server):
        if server.state.round == 2:
            raise Stopped
        return play(server)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Server, "play", two_rounds)
        simulate(root, output, overrides)
    typed = [f"resume={output}"]
    return drive(
        place_run(Job(compose(typed), typed), output), DirectLink(SimulatedWorker(1).handle)
    )


@pytest.mark.parametrize(
    "method", [pytest.param(each, marks=[pytest.mark.slow] * (each in PLAIN)) for each in METHODS]
)
@pytest.mark.usefixtures("no_noise", "no_page")
def test_an_unbroken_run_equals_a_resumed_simulation(near, root, tmp_path, monkeypatch, method):
    overrides = f"{QUICK} method={method}"
    personalised = compose([f"method={method}"]).personalised
    if personalised:
        overrides = overrides.replace("eval.every=0", "")
    if method in SIMULATED_ONLY:
        with pytest.raises(FedQuadError, match=f"simulations only.*{SIMULATED_ONLY[method]}"):
            near.connect_all(root).run(overrides)
        assert not near.traffic
        summary = simulate(root, tmp_path / "unbroken", overrides)
        near.output = tmp_path / "unbroken"
    else:
        summary = near.connect_all(root).run(overrides)
    resumed = stopped_and_resumed(root, tmp_path / "resumed", overrides, monkeypatch)
    model = (tmp_path / "resumed/model.safetensors").read_bytes()
    if "head.weight" in load(model):
        assert near.model() == model
    else:  # sites add up the class centres in another order
        simulate(root, tmp_path / "unbroken", overrides)
        assert (tmp_path / "unbroken/model.safetensors").read_bytes() == model
        ours, theirs = load(near.model()), load(model)
        torch.testing.assert_close(ours.pop("centres"), theirs.pop("centres"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not any(line["missing"] for line in near.lines())
    assert (summary.get("personal_accuracy") is not None) == personalised
    assert summary.get("personal_accuracy") == resumed.get("personal_accuracy")
    if personalised and method not in SIMULATED_ONLY:
        own = {(tmp_path / site / "run/personal.safetensors").read_bytes() for site in near.nodes}
        assert len(own | {near.model()}) == len(near.nodes) + 1
        assert all(load(each).keys() <= load(near.model()).keys() for each in own)
