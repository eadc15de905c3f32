"""A class that is rare at a site is trained on only where other sites give it cover."""

import json

import numpy as np
import pytest
from site_images import simulate, write_site

from fedquad_flwr.client import answers
from fedquad_flwr.data.labels import class_counts
from fedquad_flwr.privacy.cover import Cover, can_lose
from fedquad_flwr.privacy.threshold import Threshold

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=1 local.epochs=1 runtime.threads=1 eval.untrained=false eval.scores=[head] "


@pytest.fixture
def owls_trained(monkeypatch):
    """For each visit, in the order of the sites' names, the owls that it trained on."""
    found, train = {}, answers.train

    def spy(visit):
        if (cats := int((visit.labels == 0).sum())) >= 10:  # not the server's made-up images
            found[cats] = int((visit.labels == 2).sum())
        return train(visit)

    monkeypatch.setattr(answers, "train", spy)
    return lambda: [found.pop(cats) for cats in sorted(found)]


def with_owls(root, owls):
    for number, (name, count) in enumerate(zip("abcd", owls, strict=False)):
        counts = {"cat": 10 + number, "dog": 10} | ({"owl": count} if count else {})
        (write_site(root / name, counts) / "test").mkdir()
    write_site(root / "a", {"cat": 5}, split="test")
    return root


@pytest.mark.parametrize(
    ("owls", "trained", "rare"),
    [
        ((1, 0, 0), [0, 0, 0], {"covered": [], "left_out": {"owl": 1}}),
        ((4, 30, 0), [0, 30, 0], {"covered": [], "left_out": {"owl": 4}}),
        ((1, 4, 4), [0, 0, 0], {"covered": [], "left_out": {"owl": 9}}),
        ((2, 4, 4), [2, 4, 4], {"covered": ["owl"], "left_out": {}}),
    ],
)
def test_sites_and_their_rehearsal(near, tmp_path, owls_trained, caplog, owls, trained, rare):
    root = with_owls(tmp_path / "images", owls)
    summary = near.connect_all(root).run(QUICK)
    assert (owls_trained(), summary["rare_classes"]) == (trained, rare)
    assert ("leave theirs out" in caplog.text) == bool(rare["left_out"])
    assert simulate(root, tmp_path / "simulated", QUICK)["rare_classes"] == rare
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()


def test_a_plain_simulation_trains_on_all(tmp_path, owls_trained):
    root = with_owls(tmp_path / "images", (1, 0, 0))
    summary = simulate(root, tmp_path / "simulated", QUICK + "privacy.min_class_count=0")
    assert owls_trained() == [1, 0, 0] and "rare_classes" not in summary


def test_only_a_sites_operator_lowers_it(near, tmp_path, owls_trained):
    root = with_owls(tmp_path / "images", (1, 2, 0))
    near.connect_all(root).connect(root / "b", cover=0)
    near.run(QUICK + "privacy.min_class_count=1")
    assert owls_trained() == [0, 2, 0]


def test_cover_that_drops_out_is_not_counted_on(near, tmp_path, owls_trained):
    """The others have masked their updates when c fails. They are asked again, without it."""

    def fail(task, reply):
        if task.kind == "train":
            reply.error = "killed"

    near.connect_all(with_owls(tmp_path / "images", (1, 5, 5, 0))).nodes["c"].garble = fail
    near.run(QUICK)
    assert owls_trained()[0] == 0 and near.lines()[0]["clients"] == [0, 1, 3]
    steps = [task.kind for node, task, _ in near.traffic if (node.name, task.round) == ("a", 1)]
    assert steps == ["train", "train", "reveal"]


def test_a_server_cannot_make_up_cover(near, tmp_path, owls_trained, monkeypatch, caplog):
    """It shows the counts of an earlier run, in which there was cover."""
    root = with_owls(tmp_path / "images", (1, 5, 5))
    near.connect_all(root).run(QUICK)
    assert owls_trained() == [1, 5, 5]
    shown = next(t.details["cover"] for _, t, _ in near.traffic if "cover" in t.details)
    monkeypatch.setattr(
        "fedquad_flwr.privacy.transcript.Transcript.model_dump_json", lambda self: shown
    )
    near.output = tmp_path / "second"
    near.run(QUICK)
    assert owls_trained() == [0, 5, 5] and "their cover is not shown" in caplog.text


def test_images_that_a_stricter_site_leaves_out_are_no_cover(near, tmp_path, owls_trained):
    root = with_owls(tmp_path / "images", (1, 5, 5))
    near.connect_all(root, min_class_count=8).connect(root / "a")
    assert near.run(QUICK)["rare_classes"] == {"covered": [], "left_out": {"owl": 11}}
    assert owls_trained() == [0, 0, 0]


def test_no_receipt_shows_whose_class_is_rare(near, tmp_path):
    near.connect_all(with_owls(tmp_path / "images", (1, 5, 5))).run(QUICK)
    receipts = [r.details["receipt"] for _, task, r in near.traffic if task.kind == "train"]
    assert [json.loads(each)["fewest"] for each in receipts] == [3, 3, 3]


@pytest.mark.parametrize("several", [False, True])
def test_a_sites_few_images_are_used_only_beside_five_that_any_other_site_lacks(several):
    """Whatever the sites' thresholds, and whoever is absent or drops out as the receipts allow."""
    rng, relied = np.random.default_rng(0), 0
    for _ in range(300):
        chances, count = rng.uniform(0.02, 0.25, 6), rng.integers(3, 8)
        labels = [
            (rng.random((30, 6)) < chances).astype(np.int8)
            if several
            else rng.choice(6, 30, p=chances / chances.sum())
            for _ in range(count)
        ]
        own = [Threshold(least, least) for least in rng.choice([5, 5, 5, 8], count)]
        sites = [Cover.of_site(y, 6, 5, each) for y, each in zip(labels, own, strict=True)]
        total = Cover(sum(each.capped for each in sites), sum(each.rare for each in sites), 5)
        asked = rng.integers(count - 1, count + 1)
        told = [each._replace(hidden=total.hidden(count - asked)) for each in own[:asked]]
        spare = min((n for each in told if (n := can_lose(each, 5)) is not None), default=0)
        pairs = list(zip(labels, told, strict=False))[: asked - spare]
        used = np.array([class_counts(y[each.trainable(y, 6)], 6) for y, each in pairs])
        for site, label in np.argwhere((used > 0) & (used < 5)):
            relied += 1
            assert (used[:, label].sum() - np.delete(used[:, label], site) >= 5).all()
    assert relied > 100
