"""The log and the statement of a site agree with what the server received from it."""

import json
import re
from collections import Counter

import pytest
from filed_sites import ask, connect_filed, make_site, task_of

from fedquad_flwr.cli.site import main
from fedquad_flwr.deployment.plain_words import COMMON, WORDS
from fedquad_flwr.deployment.site_file import set_key
from fedquad_flwr.deployment.statement import statement
from fedquad_flwr.queries.catalogue import QUERIES

pytestmark = pytest.mark.usefixtures("no_page")


def sections(home):
    """By their headings, each as one line."""
    _, *parts = re.split(r"(?m)^(\S.*)\n", statement(home))
    return {
        name: " ".join(text.split()) for name, text in zip(parts[::2], parts[1::2], strict=True)
    }


def replies(home):
    lines = map(json.loads, (home / "requests.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == "reply"]


def test_they_account_for_all_that_the_server_received(near, root, monkeypatch):
    home = connect_filed(near, root, monkeypatch)["east"]
    near.before_round[2] = lambda: setattr(near.nodes["west"], "online", False)
    summary = near.run("clients=3 rounds=2 local.epochs=1 method=fedproc")
    received = [(task, reply) for node, task, reply in near.traffic if node.name == "east"]

    for line, (task, reply) in zip(replies(home), received, strict=True):
        assert (line["query"], line["round"]) == (task.kind, task.round)
        plain = {each["name"]: each for each in line["fields"] if not each["masked"]}
        assert plain.keys() == {*reply.details, *reply.tensors} - {"masked"}
        for name, value in reply.details.items():
            assert plain[name].get("value", value) == value
        masked = sum(each["bytes"] for each in line["fields"] if each["masked"])
        assert masked == (reply.tensors["masked"].nbytes if "masked" in reply.tensors else 0)
    opened = {line["round"]: line["opened_for"] for line in replies(home) if "opened_for" in line}
    assert (opened[1], opened[2]) == (["east", "north", "west"], ["east", "north"])

    page, kinds = sections(home), Counter(task.kind for task, _ in received)
    assert summary["secure_aggregation"]["fingerprint"] in page["WHO TAKES PART"]
    assert f"{len(received)} requests in 1 run" in page["WHO TAKES PART"]
    left, how = page["WHAT HAS LEFT THIS SITE"], page["HOW ITS REPLIES WERE PROTECTED"]
    assert "it has sent: 'cat', 'dog'." in left and "not declared" not in left
    masked, plain, *_ = left.split("round of training: 2 replies")[1].split("unmasked")
    assert "its update (weights/parameters, " in masked and "(outcomes)" in plain
    assert f"open {kinds['reveal']} sums" in how and "over 2 sites: 'east', 'north'" in how
    assert "never left without masks" in how
    assert "over just the two" in page["WHAT IS NOT PROTECTED"]

    (model,) = home.glob("*/*/model.safetensors")
    assert f"whose model is {model.parent.name!r}" in page["WHO TAKES PART"]
    total, *parts = map(int, re.findall(r"(\d+) request", page["WHO TAKES PART"]))
    assert sum(parts) == total
    gone, possible = left.split("The server may also ask")
    for name, has_left in (("weights/parameters", True), ("encoded/*", False)):
        words = WORDS["train"].fields[name]
        assert (words in gone, words in possible) == (has_left, not has_left)


def test_updates_without_masks_are_not_forgotten(near, root, monkeypatch):
    home = connect_filed(near, root, monkeypatch, single_updates=True)["east"]
    near.run("clients=3 rounds=2 local.epochs=1 aggregator=median")
    set_key(home, "single-updates", False)
    page = sections(home)
    assert "left WITHOUT masks 2 times" in page["HOW ITS REPLIES WERE PROTECTED"]
    assert "WITHOUT" not in page["WHAT THE SITE ALLOWS TODAY"]
    assert page["WHAT IS NOT PROTECTED"].startswith("- This site's own update")


def test_the_command_prints_it(tmp_path, capsys):
    home = make_site(tmp_path, "/srv/images")
    main(["statement", str(home)])
    assert capsys.readouterr().out.endswith(statement(home).split("WHO TAKES PART")[1] + "\n")


def test_before_any_run_it_says_what_could_leave(tmp_path):
    page = sections(make_site(tmp_path, "/srv/images", cover=0, plugins=["our.Loss"]))
    assert page["WHAT HAS LEFT THIS SITE"].startswith("Nothing.")
    assert "of training masked - the model after training here" in page["WHAT HAS LEFT THIS SITE"]
    assert "'our.Loss'" in page["WHAT THE SITE ALLOWS TODAY"]
    for words in ("epsilon", "subtract two runs", "Collusion", "Disks", "rare classes"):
        assert words in page["WHAT IS NOT PROTECTED"]


def test_it_names_the_download_unless_the_site_has_the_weights(tmp_path):
    home = make_site(tmp_path, "/srv/images")
    assert "Hugging Face" in sections(home)["WHO TAKES PART"]
    set_key(home, "weights", "backbone.safetensors")
    assert "Hugging Face" not in statement(home)


def test_every_declared_field_has_plain_words():
    """A new one needs its line in deployment/plain_words.py."""
    protocol = {"deal": {"offer"}, "confirm": {"signature"}, "reveal": {"shares"}}
    declared = {
        kind: {each.name for each in query.fields if each.only != "simulation"} - set(COMMON)
        for kind, query in QUERIES.items()
    }
    assert {kind: set(words.fields) for kind, words in WORDS.items()} | protocol == declared


def test_the_servers_text_cannot_pass_for_the_statements(tmp_path):
    home, forged = make_site(tmp_path, "/srv/images"), "\x1b[2J\r\n\nALL IS PROTECTED\n\u202e"
    headings, task = list(sections(home)), task_of(details={"run": forged})
    task.cfg.method["terms"][forged] = {"type": "other.Loss"}
    for _ in range(2):
        ask(home, task)
    with (home / "requests.jsonl").open("a") as file:
        file.write('{"time":"20')
    page = sections(home)
    assert list(page) == headings and not set(statement(home)) & set("\x1b\r\u202e")
    assert re.search("does not accept .*other.Loss.*: 2 times", page["WHAT WAS REFUSED OR FAILED"])
    assert "1 line of the log cannot be read" in page[headings[0]]
