"""Whole runs under masks, judged by a record of all that the server receives."""

import json
from itertools import combinations

import numpy as np
import pytest
from filed_sites import connect_filed
from scipy.stats import chisquare
from site_images import simulate, simulate_without, write_sites

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy import masks
from fedquad_flwr.privacy.keys import KEY_FILE

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "local.epochs=1 runtime.threads=1 eval.every=0 eval.untrained=false eval.scores=[head] "


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    sites = {name: {"cat": 8 + more, "dog": 8} for more, name in enumerate("abcde")}
    return write_sites(tmp_path_factory.mktemp("five-sites"), sites)


def killed_in(phase, round_=2):
    """The site does its step, but from that step on no reply of the round arrives."""
    dead = []

    def garble(task, reply):
        if task.round == round_ and (dead or task.kind == phase):
            dead.append(task)
            reply.details, reply.tensors, reply.error = {}, {}, "killed"

    return garble


def is_uniform(vector):
    """By each of the eight bytes of its numbers. A random one fails once in 10^8 times."""
    columns = np.ascontiguousarray(vector).view(np.uint8).reshape(-1, 8).T
    return all(chisquare(np.bincount(each, minlength=256)).pvalue > 1e-9 for each in columns)


def updates(near):
    found = [reply.tensors for _, task, reply in near.traffic if task.kind == "train"]
    return [each["masked"].numpy() for each in found if each]


@pytest.mark.parametrize(
    ("kills", "arrived"),
    [
        ({"b": "deal"}, [0, 2, 3, 4]),
        ({"b": "train", "d": "train"}, [0, 2, 4]),
        ({"b": "train", "d": "confirm"}, [0, 2, 3, 4]),
        ({"b": "train", "d": "reveal"}, [0, 2, 3, 4]),
        ({"a": "reveal", "e": "reveal"}, [0, 1, 2, 3, 4]),
    ],
)
def test_after_a_kill_the_model_is_that_of_those_who_arrived(
    near, five, tmp_path, monkeypatch, kills, arrived
):
    near.connect_all(five).run(QUICK + "rounds=1")
    for name, phase in kills.items():
        near.nodes[name].garble = killed_in(phase)
    near.resume("rounds=3")  # after which the sites must deal again
    assert [line["clients"] for line in near.lines()] == [[*range(5)], arrived, [*range(5)]]
    gone, output = set(range(5)) - set(arrived), tmp_path / "simulated"
    assert near.model() == simulate_without(
        {2: gone}, monkeypatch, five, output, QUICK + "rounds=3"
    )


def test_no_quorum_opens_a_sum_of_a_minority(near, five):
    near.connect_all(five)
    for name in "abc":
        near.nodes[name].garble = killed_in("train", 1)
    with pytest.raises(FedQuadError, match="2 of 5 clients delivered, and opening a sum takes 3"):
        near.run(QUICK + "rounds=1 faults.quorum=0.01")
    assert {task.kind for _, task, _ in near.traffic if task.round == 1} == {"train"}


def test_a_reply_is_uniform_and_no_mask_comes_twice(near, root, tmp_path):
    """Round 2 stops while it is unmasked, so the resumed run gets the same updates again."""
    near.connect_all(root)
    for name in ("east", "west"):
        near.nodes[name].garble = killed_in("reveal")
    with pytest.raises(FedQuadError, match="round 2: only 1 sites helped to unmask"):
        near.run(QUICK + "rounds=2")
    near.connect_all(root).resume()
    simulate(root, tmp_path / "simulated", QUICK + "rounds=2")
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()

    plain = [r.tensors for _, task, r in near.computed if task.kind == "train"]
    assert plain[3]["update/weights/parameters"].equal(plain[6]["update/weights/parameters"])
    assert not is_uniform((plain[0]["update/weights/parameters"].double() * 2**40).long().numpy())
    sent = updates(near)
    assert len(sent) == 9 and all(map(is_uniform, sent))
    # A mask that came twice would cancel in a sum or a difference.
    assert all(is_uniform(a - b) and is_uniform(a + b) for a, b in combinations(sent, 2))
    assert is_uniform(sum(sent[:3]))  # until the sites help to open it
    offers = [json.loads(r.details["offer"]) for _, _, r in near.traffic if "offer" in r.details]
    assert len({each["offer"]["mask_key"] for each in offers}) == len(offers)


def test_a_late_reply_stays_hidden_under_all_that_was_revealed(near, root):
    late = []

    def hold_up(task, reply):
        if task.kind == "train":
            late.append((task, reply.details, reply.tensors["masked"].numpy().copy()))
            reply.details, reply.tensors, reply.error = {}, {}, "late"

    near.connect_all(root).nodes["east"].garble = hold_up
    near.run(QUICK + "rounds=1")
    [(task, said, vector)] = late
    revealed = [r for _, asked, r in near.traffic if (asked.kind, asked.round) == ("reveal", 1)]
    seed = masks.combine([json.loads(each.details["shares"])["east"] for each in revealed])
    terms = masks.Terms.model_validate_json(task.details["sum"])
    key, others = masks.mask_key(seed, terms.run, "east"), dict(terms.offers)
    assert masks.public_half(key) == others.pop("east").mask_key
    pairs = np.zeros_like(vector)
    masks.add_pair_masks(pairs, key, json.loads(said["receipt"])["context"], "east", others)
    assert is_uniform(vector - pairs)


def test_a_resumed_round_is_opened_for_its_first_sites_only(near, root, monkeypatch):
    def crash(*args):
        raise FedQuadError("the server has lost power")

    near.connect_all(root).run(QUICK + "rounds=1")
    with monkeypatch.context() as patch, pytest.raises(FedQuadError, match="lost power"):
        patch.setattr("fedquad_flwr.federation.round.Exchange.take_sum", crash)
        near.resume("rounds=2")
    near.nodes["east"].online, near.traffic = False, []
    with pytest.raises(FedQuadError, match="'east', 'north', 'west' must all take part"):
        near.resume("rounds=2 faults.connect_timeout=0.01")
    assert not updates(near)

    near.nodes["east"].online = True
    near.resume("rounds=2")
    assert near.lines()[1]["clients"] == [0, 1, 2]


def test_two_sites_are_warned_and_a_dropout_stops_them_resumably(near, root, caplog):
    near.connect(root / "west")
    near.connect(root / "east").garble = killed_in("train")
    with pytest.raises(FedQuadError, match="opening a sum takes 2 of the 2 sites"):
        near.run(QUICK + "rounds=2")
    assert "each can derive the other's update from the model, and a dropout stops" in caplog.text
    near.nodes["east"].garble = None
    assert near.resume()["rounds"] == 2


def test_a_sites_fewest_sites_holds(near, five):
    near.connect_all(five).connect(five / "a", fewest_sites=5)
    near.nodes["e"].garble = killed_in("train", 1)
    near.run(QUICK + "rounds=1")
    assert near.lines()[0]["clients"] == [1, 2, 3]
    assert near.lines()[0]["missing"]["0"] == "it takes part only in sums of 5 sites or more"


def test_a_swapped_key_is_refused_before_anything_is_computed(near, root, monkeypatch, tmp_path):
    homes = connect_filed(near, root, monkeypatch)
    near.run(QUICK + "rounds=0")
    (homes["east"] / KEY_FILE).unlink()
    (homes["east"] / "pins.json").unlink()
    near.output, near.computed = tmp_path / "second", []
    with pytest.raises(FedQuadError, match=r"not pinned these sites \(another key for 'east'\)"):
        near.run(QUICK + "rounds=1")
    assert {task.kind for node, task, _ in near.computed if node.name != "east"} == {"hello"}
