"""A site's log holds every request, and all that left."""

import json
import random

import pytest
from filed_sites import ask, make_site, task_of

from fedquad_flwr.deployment.node_config import Refusal
from fedquad_flwr.deployment.site_log import SiteLog, log_unread, read_log, settings_for_request
from fedquad_flwr.queries.messages import Reply

pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture
def home(tmp_path, root):
    return make_site(tmp_path / "east", root / "east")


@pytest.fixture(scope="module")
def hello():
    return task_of()


def lines(home):
    return [json.loads(line) for line in (home / "requests.jsonl").read_text().splitlines()]


def test_a_greeting_is_logged_as_it_was_sent(home, hello):
    reply = ask(home, hello)
    request, sent = lines(home)
    assert (request["event"], request["query"], request["settings"]["rounds"]) == (
        "request", "hello", 20,
    )  # fmt: skip
    assert {field["name"]: field["value"] for field in sent["fields"]} == reply.details
    assert (home / "requests.jsonl").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("kind", ["hello", "no such query"])
def test_a_refusal_is_logged(home, kind):
    reply = ask(home, task_of("eval.validation=0.9" * (kind == "hello"), kind))
    assert reply.error and lines(home)[-1]["refused"] == reply.error


def test_a_request_that_meets_a_broken_file_is_logged(home, caplog):
    with (home / "site.toml").open("a") as file:
        file.write("fewest_sites = 3")
    with pytest.raises(Refusal) as raised:
        settings_for_request(home)
    assert lines(home)[-1]["refused"] == str(raised.value) and "'fewest_sites'" in caplog.text


def test_nothing_is_computed_or_sent_without_a_log(home, hello, monkeypatch):
    (home / "requests.jsonl").symlink_to("/dev/full")
    monkeypatch.setattr("fedquad_flwr.deployment.site.respond", pytest.fail)
    assert ask(home, hello) == Reply(
        error="it cannot write its log of requests, so it sends nothing"
    )


def test_a_reply_that_cannot_be_logged_is_dropped(tmp_path, hello):
    def answer(task):
        (tmp_path / "requests.jsonl").rename(tmp_path / "before")
        (tmp_path / "requests.jsonl").mkdir()
        return Reply({"classes": ["cat"]})

    reply = SiteLog(tmp_path).around(answer, hello)
    assert "cannot write its log" in reply.error and not reply.details


def test_a_torn_line_costs_only_itself(tmp_path):
    rng, path, torn = random.Random(0), tmp_path / "requests.jsonl", 30
    for number in range(torn):
        log_unread(tmp_path, f"reason {number}")
        whole = path.read_bytes()
        last = whole.splitlines()[-1]
        path.write_bytes(whole + rng.choice([last[: rng.randrange(1, len(last))], bytes(9)]))
    found = list(read_log(tmp_path))
    assert found.count(None) == torn
    reasons = [line["refused"] for line in found if line and line["event"] == "reply"]
    assert reasons == [f"reason {number}" for number in range(torn)]


def test_the_servers_text_is_cut_and_stays_text(home):
    task = task_of(kind="\x1b[2J\n" + "x" * 10**6, details={"run": ["\u202e"] * 10**5})
    task.cfg.method["name"] = "y" * 10**6
    ask(home, task)
    written = (home / "requests.jsonl").read_text()
    assert len(written) < 30_000 and written.isascii() and "\x1b" not in written
    assert len(lines(home)) == 2
