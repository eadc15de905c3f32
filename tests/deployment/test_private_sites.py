"""Real sites under an epsilon: their shares of the noise, their budgets and their accounts."""

import numpy as np
import pytest
from filed_sites import connect_filed
from safetensors.torch import load_file
from site_images import SITES, write_sites
from test_site_statement import sections
from torch.nn.functional import cross_entropy

from fedquad_flwr.deployment.site_file import set_key
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy.accounting import Spending, epsilon_of
from fedquad_flwr.privacy.gaussian import CLIPPED, GRID
from fedquad_flwr.privacy.spending import ACCOUNT_FILE, Account
from fedquad_flwr.runs.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("no_page")

RUN = "privacy.epsilon=2 rounds=2"


def spent(home):
    return epsilon_of(sum(Account(home / ACCOUNT_FILE).spending().values(), Spending()), 1e-5)


def last_noise(near, summary, sites):
    """The noise in the last round's opened sum, over what was planned for it."""
    latest = {
        node.name: reply
        for node, task, reply in near.computed
        if task.round == 2 and task.kind == "private"
    }
    exact = sum(latest[name].tensors["head_gradient"] for name in sites).numpy()
    images = sum(summary["sites"][name]["train_images"] for name in sites)
    mean = load_file(near.output / "checkpoint.safetensors")["kept/released/head_gradient 2"]
    noise = mean.double().numpy() * images * CLIPPED * GRID - exact
    return np.std(noise) / (summary["privacy"]["sums"]["head_gradient"]["noise"] * GRID)


def test_any_two_of_three_shares_are_the_whole_noise(near, root, monkeypatch):
    homes = connect_filed(near, root, monkeypatch)
    summary = near.run(RUN)
    assert last_noise(near, summary, SITES) == pytest.approx((3 / 2) ** 0.5, rel=0.03)
    assert {task.kind for _, task, _ in near.traffic} == {
        "hello",
        "deal",
        "private",
        "reveal",
        "score",
    }
    for _, task, reply in near.traffic:
        assert task.kind != "private" or reply.tensors.keys() == {"masked"}
        assert task.kind != "hello" or reply.details["data"] == "private"
    assert spent(homes["east"]) == pytest.approx(summary["privacy"]["epsilon"], abs=1e-3)
    assert (
        "By image, it has spent epsilon 2 in 1 run"
        in sections(homes["east"])["DIFFERENTIAL PRIVACY"]
    )
    [model] = homes["east"].glob("*/*/model.safetensors")
    assert model.read_bytes() == near.model()


def test_after_a_dropout_the_others_add_more_and_pay_once(near, root, monkeypatch):
    homes = connect_filed(near, root, monkeypatch)

    def lose(task, reply):
        if task.kind == "private" and task.round == 2:
            reply.error = "cut off"

    near.nodes["west"].garble = lose
    summary = near.run(RUN)
    assert last_noise(near, summary, ["east", "north"]) == pytest.approx(2**0.5, rel=0.03)
    assert spent(homes["east"]) == pytest.approx(2, abs=0.01)


def test_a_sum_that_the_server_lost_comes_again_with_the_same_noise(near, root, monkeypatch):
    homes, save, lost = connect_filed(near, root, monkeypatch), Checkpoint.save, []

    def die_once(checkpoint, folder):
        if not lost and "released/head_gradient 2" in checkpoint.kept:
            lost.append(checkpoint.kept["released/head_gradient 2"])
            monkeypatch.setattr("fedquad_flwr.runs.driver._Run.note_status", lambda *_, **__: None)
            raise KeyboardInterrupt
        save(checkpoint, folder)

    monkeypatch.setattr(Checkpoint, "save", die_once)
    with pytest.raises(KeyboardInterrupt):
        near.run(RUN)
    summary = near.resume()
    assert Checkpoint.load(near.output).kept["released/head_gradient 2"].equal(lost[0])
    assert spent(homes["east"]) == pytest.approx(summary["privacy"]["epsilon"], abs=1e-3)


def test_a_site_keeps_its_total_over_runs(near, root, monkeypatch, tmp_path):
    homes = connect_filed(near, root, monkeypatch, max_epsilon=3)
    for number in range(2):
        near.output = tmp_path / f"run{number}"
        near.run(RUN)
    near.output, before = tmp_path / "third", spent(homes["east"])
    assert 2.9 < before < 3  # two runs of 2 make 2.95
    with pytest.raises(FedQuadError, match=r"max-epsilon = 3 .* has spent 2\.9\d, and this run"):
        near.run(RUN)
    assert spent(homes["east"]) == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("method=fedavg", "needs privacy.epsilon"),
        (f"{RUN} privacy.unit=client", "needs privacy.unit=image"),
        (f"{RUN} data.test_fraction=0.5", "needs data.test_fraction=0.2"),
        (f"{RUN} eval.validation=0.3", "needs eval.validation=0"),
    ],
)
def test_a_site_that_demands_an_epsilon_refuses_a_way_around_it(
    near, root, monkeypatch, line, cause
):
    connect_filed(near, root, monkeypatch, max_epsilon=3)
    with pytest.raises(FedQuadError, match=cause):
        near.run(f"clients=3 {line}")
    assert not near.computed


def test_a_site_goes_by_the_noise_and_not_by_the_servers_word(near, root, monkeypatch):
    connect_filed(near, root, monkeypatch)
    monkeypatch.setattr("fedquad_flwr.federation.private.budget.least_noise", lambda *_: 0.3)
    with pytest.raises(FedQuadError, match="it takes runs of up to epsilon 10"):
        near.run(RUN)


def test_by_client_it_claims_nothing_for_the_selection(near, tmp_path, monkeypatch):
    root = write_sites(tmp_path / "images", dict(zip("abcd", [*SITES.values()] * 2, strict=False)))
    homes = connect_filed(near, root, monkeypatch)
    line = "privacy.unit=client method=scaffold participation=0.75 local.epochs=1"
    summary = near.run(f"{RUN} {line}")
    assert summary["privacy"]["sums"]["update"]["rate"] == 1
    assert [len(line["clients"]) for line in near.lines()] == [3, 3]
    assert 0 < max(map(spent, homes.values())) <= 2


def test_dp_sgd_by_patient(near, root, tmp_path, monkeypatch):
    homes = connect_filed(near, root, monkeypatch)
    for name, home in homes.items():
        files = sorted((root / name).rglob("*.png"))
        rows = [f"{file},{file.parent.name},{name}{row // 2}" for row, file in enumerate(files)]
        (table := tmp_path / f"{name}.csv").write_text("\n".join(["path,label,patient", *rows]))
        set_key(home, "data-path", str(table))
    summary = near.run(f"{RUN} privacy.unit=group method=fedquad local.batch_size=8")
    sums = summary["privacy"]["sums"]
    assert sums["count"]["count"] == 1 and 0.05 < sums["gradient"]["rate"] < 0.2
    assert spent(homes["east"]) == pytest.approx(summary["privacy"]["epsilon"], abs=1e-3)


def test_a_task_that_fails_for_some_images_gives_the_server_no_error(near, root, monkeypatch):
    def loss(_self, logits, labels):
        if (labels == 0).any():
            raise IndexError("as a server's made-up model could cause")
        return cross_entropy(logits, labels)

    monkeypatch.setattr("fedquad_flwr.objectives.targets.OneLabel.loss", loss)
    connect_filed(near, root, monkeypatch)
    near.run("privacy.epsilon=2 rounds=1")
    assert not any(reply.error for _, _, reply in near.traffic)
    [east] = (
        r.tensors["head_gradient"]
        for n, t, r in near.computed
        if n.name == "east" and t.round and t.kind == "private"
    )
    cats, dogs, owls, _ = east.view(4, -1)  # its dogs are in the sum, and its cats are not
    assert dogs.any() and cats.equal(owls)


@pytest.mark.parametrize(("method", "last"), [("supcon", "centres"), ("fedper", "local_layers")])
def test_what_is_asked_after_the_rounds_is_charged_too(near, root, monkeypatch, method, last):
    homes = connect_filed(near, root, monkeypatch, max_epsilon=2, privacy_unit="client")
    summary = near.run(f"{RUN} privacy.unit=client method={method} local.epochs=1")
    assert summary["privacy"]["sums"][last]["count"] == 1
    assert spent(homes["east"]) == pytest.approx(summary["privacy"]["epsilon"], abs=1e-3)
    assert summary.get("personal_accuracy") is None  # which would be of a model without noise


def test_a_greeting_tells_nothing_of_a_stratified_split(near, root, monkeypatch):
    connect_filed(near, root, monkeypatch, max_epsilon=3)
    near.run("privacy.epsilon=2 rounds=1 eval.calibration_share=null")
    greetings = [reply.details for _, task, reply in near.traffic if task.kind == "hello"]
    assert [each["spare_images"] for each in greetings] == [0, 0, 0]
