"""Sites that come late, go away, hang or send nonsense."""

import json
import shutil

import pytest
import torch
from site_images import simulate, write_site

from fedquad_flwr.errors import FedQuadError

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=1 local.epochs=1 runtime.threads=1 "


def switch(node, **state):
    return lambda: vars(node).update(state)


def on(kind, change):
    return lambda task, reply: change(reply) if task.kind == kind else None


def put(name, value):
    return lambda reply: reply.tensors.update({name: value})


def say(**details):
    return lambda reply: reply.details.update(details)


def spoil(reply):
    reply.tensors["update/weights/parameters"][7] = torch.nan


def test_a_late_site_joins_and_an_absent_one_returns(near, root, caplog):
    near.connect_all(root)
    east, north = near.nodes["east"], near.nodes["north"]
    east.online = False
    near.before_round = {
        2: switch(east, online=True),
        3: switch(north, online=False),
        4: switch(north, online=True),
    }
    summary = near.run(QUICK + "rounds=4 method=moon")
    assert summary["site_names"] == ["north", "west", "east"]
    assert [line["clients"] for line in near.lines()] == [[0, 1], [0, 1, 2], [1, 2], [0, 1, 2]]
    assert [line["images"] for line in near.lines()] == [52, 72, 48, 72]
    assert near.lines()[2]["missing"] == {"0": "not connected"}
    for words in ("site 'east' joins", "site 'north' is away", "site 'north' is back"):
        assert words in caplog.text
    assert near.model("east") == near.model()


def test_a_restarted_site_without_a_key_keeps_its_place_and_state(near, root, tmp_path):
    """It has a new node id, and the SuperLink still lists the old one."""

    def restart():
        near.nodes["east"].hangs = True
        near.connect(root / "east", registered=False, key="east again")

    near.connect_all(root, registered=False).before_round[2] = restart
    summary = near.run(QUICK + "rounds=3 method=moon")
    simulate(root, tmp_path / "simulated", QUICK + "rounds=3 method=moon")
    assert len(summary["sites"]) == 3
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()


def test_a_site_that_lost_its_state_is_named(near, root, tmp_path, caplog):
    near.connect_all(root).before_round[2] = lambda: shutil.rmtree(tmp_path / "east/.state")
    near.run(QUICK + "rounds=2 method=moon")
    assert near.lines()[1]["clients"] == [0, 1, 2]
    assert caplog.text.count("has lost its client state") == 1
    assert "site 'east' has lost" in caplog.text


def test_a_stock_supernode_that_lost_its_key_misses_one_round(near, root, tmp_path):
    near.connect_all(root).before_round[2] = lambda: shutil.rmtree(tmp_path / "east")
    near.run(QUICK + "rounds=3 eval.every=0")
    assert [line["clients"] for line in near.lines()] == [[0, 1, 2], [1, 2], [0, 1, 2]]


def test_late_sites_bring_no_class_and_take_no_name(near, root, caplog):
    def arrive():
        near.connect(root / "west")
        near.connect(root / "north", registered=False, key="other", site_name="east")

    near.connect(root / "east"), near.connect(root / "north")
    near.before_round[2] = arrive
    summary = near.run(QUICK + "rounds=2")
    assert summary["site_names"] == ["east", "north"]
    assert sorted(summary["left_out"].values()) == [
        "it has classes that no site had before round 1: '猫 =x'",
        "the name 'east' is taken",
    ]


def test_rounds_stop_waiting_for_a_site_that_hangs(near, root, monkeypatch):
    # These sites take turns, so on a slow machine the last would find its time up.
    monkeypatch.setattr("fedquad_flwr.flower.executor._overdue", lambda message: False)
    west = near.connect_all(root).nodes["west"]
    near.before_round = {2: switch(west, hangs=True), 5: switch(west, hangs=False)}
    near.run(QUICK + "rounds=6 eval.every=0 faults.round_timeout=0.5")
    reasons = [line["missing"].get("2") for line in near.lines()]
    assert reasons[:4] == [None, "no answer in time", "no answer in time", "not connected"]
    assert reasons[5] is None


def test_the_others_are_reweighted_without_a_site_that_sends_nan(near, root, caplog):
    near.connect_all(root).nodes["east"].tamper = on("train", spoil)
    near.run(QUICK + "rounds=2")
    first, second = (
        {
            node.name: (task, reply)
            for node, task, reply in near.computed
            if (task.kind, task.round) == ("train", number)
        }
        for number in (1, 2)
    )
    north, west = (first[n][1].tensors["update/weights/parameters"] for n in ("north", "west"))
    received = second["east"][0].tensors["weights/parameters"]
    torch.testing.assert_close(received, (24 * north + 28 * west) / 52)
    assert "round 1: site 'east' is left out: its parameters diverged" in caplog.text


@pytest.mark.parametrize("claimed", [144, 1])
def test_a_site_with_another_number_of_images_is_greeted_again(near, root, caplog, claimed):
    def claim(task, reply):
        if (task.kind, task.round) == ("train", 1):
            reply.details["outcomes"] = [claimed]

    near.connect_all(root).nodes["east"].tamper = claim
    near.run(QUICK + "rounds=2")
    assert [line["images"] for line in near.lines()] == [24 + 28, 20 + 24 + 28]
    assert "it no longer has the 20 images that it joined with" in caplog.text


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("fedquad", put("update/weights/parameters", torch.zeros(3))),
        ("fedquad", put("update/weights/extra", torch.zeros(3))),
        ("fedquad", put("update/reported/quadruplet_share", torch.zeros(2))),
        ("fedquad", put("update/reported/loss", torch.tensor(1))),
        ("fedquad", say(outcomes=[10**30])),
        ("fedquad", say(outcomes=[True])),
        ("fedquad", say(outcomes="20")),
        ("fedquad", say(outcomes=["two\nlines \x1b[2J \ud800"])),
        ("scaffold", put("update/reported/control", torch.zeros(1))),
        ("fedproc", put("update/class_counts/prototypes", torch.ones(4, 1))),
        ("moon", put("state/0/ticket", torch.zeros(5))),
    ],
)
def test_a_malformed_update_costs_only_its_own_site(near, root, method, change):
    near.connect_all(root)
    near.nodes = dict(reversed(near.nodes.items()))  # so that it is the first to arrive
    near.nodes["east"].tamper = on("train", change)
    near.run(f"{QUICK} method={method}")
    [line] = near.lines()
    assert (line["clients"], line["images"]) == ([1, 2], 52)
    assert line["missing"]["0"].isprintable()


@pytest.mark.parametrize(
    ("method", "name", "added"),
    [
        ("scaffold", "reported/control", None),
        ("fedproc", "class_counts/prototypes", None),
        ("fedquad", "reported/quadruplet_share", None),
        ("fedquad", "reported/geometry", torch.zeros(9)),
        ("fedavg", "reported/quadruplet_share", torch.zeros(())),
    ],
)
def test_a_site_sends_no_update_with_other_reports_than_its_methods(
    near, root, method, name, added
):
    key = f"update/{name}"
    change = (lambda reply: reply.tensors.pop(key)) if added is None else put(key, added)
    near.connect_all(root).nodes["east"].tamper = on("train", change)
    near.run(f"{QUICK} method={method}")
    [line] = near.lines()
    assert (line["clients"], line["images"]) == ([1, 2], 52)
    assert f"its {name} is not what the method reports" in line["missing"]["0"]
    sent = [r for node, task, r in near.traffic if (node.name, task.kind) == ("east", "train")]
    assert sent and not any(reply.tensors for reply in sent)


def test_a_users_term_may_skip_a_report_but_not_the_counts_of_one(near, root):
    near.connect_all(root).nodes["east"].tamper = on(
        "train", lambda reply: reply.tensors.pop("update/class_counts/always")
    )
    near.run(QUICK + "+method.terms.occasional.type=occasional_reports.Occasional")
    assert "its sums and counts by class don't match" in near.lines()[0]["missing"]["0"]


@pytest.mark.parametrize(
    "change",
    [
        lambda reply: reply.details.clear(),
        say(classes="cat"),
        say(classes=["\ud800"]),
        say(size=10**6),
        say(train_images=-1),
        say(range=[9, 1]),
        say(spare_images=20),
        say(device=["cpu"]),
        say(key="00"),
    ],
)
def test_a_malformed_greeting_costs_only_its_own_site(near, root, caplog, change):
    near.connect_all(root).nodes["east"].garble = on("hello", change)
    summary = near.run("rounds=0")
    assert summary["site_names"] == ["north", "west"]
    assert "site 'east' cannot join: its greeting is malformed" in caplog.text


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("score", put("confusion", torch.zeros(2, 2, dtype=torch.int64))),
        ("score", put("confusion", torch.full((4, 4), torch.nan))),
        ("score", put("confusion", torch.full((4, 4), -1))),
        ("centres", put("class_sums/centres", torch.zeros(1))),
        ("centres", put("class_counts/centres", torch.full((4, 1), torch.nan))),
        ("centres", put("class_counts/centres", torch.full((4, 1), 7.0))),
        ("score", put("confusion", torch.eye(4, dtype=torch.int64) * 100)),
        ("score", put("gaps", torch.full((15,), 2**40))),
    ],
)
def test_malformed_statistics_cost_only_their_own_site(near, root, caplog, kind, change):
    near.connect_all(root).nodes["west"].tamper = on(kind, change)
    summary = near.run("rounds=0 method=fedquad_no_ce")
    assert 0 <= summary["centres_accuracy"] <= 100
    assert caplog.text.count("is left out") == caplog.text.count("'west' is left out") == 1


def test_no_score_is_reported_below_the_quorum(near, root):
    near.connect_all(root)
    for name in ("east", "west"):
        near.nodes[name].tamper = on("score", lambda reply: reply.tensors.clear())
    with pytest.raises(
        FedQuadError, match="scoring: 1 of 3 clients delivered, and the quorum is 2"
    ):
        near.run("rounds=0")
    assert json.loads((near.output / "summary.json").read_text())["status"] == "failed"


def test_too_few_sites(near, root, tmp_path):
    near.connect(root / "east"), near.connect(root / "west")
    with pytest.raises(FedQuadError, match="only 2 of 3 nodes connected within"):
        near.run("clients=3 faults.connect_timeout=0.01")
    near.connect(write_site(tmp_path / "few", {"cat": 2, "dog": 2}))
    with pytest.raises(FedQuadError, match=r"2 of 3 sites can join \('few': it has fewer than 5"):
        near.run("clients=3")


def test_one_site_is_no_federation(near, root):
    with pytest.raises(FedQuadError, match="only into sums of two or more"):
        near.connect_all(root).run("clients=1")


def test_a_quorum_of_the_sites_can_resume(near, root):
    near.connect_all(root).run(QUICK)
    near.nodes["east"].online = False
    near.resume("rounds=2 faults.connect_timeout=0.01")
    assert near.lines()[1]["clients"] == [1, 2]


@pytest.mark.parametrize("row", range(3))
def test_moments_that_no_pixels_have_stop_the_run(near, root, row):
    def falsify(task, reply):
        if task.kind == "moments":
            reply.tensors["moments"][row] *= -100

    near.connect_all(root).nodes["east"].tamper = falsify
    with pytest.raises(FedQuadError, match="sums that no pixels can have"):
        near.run("clients=3 rounds=1")
