"""`fedquad server` and three of `fedquad site`, by the commands of docs/deployment.md.

The tests share one federation, and each leaves it in working order.
"""

import csv
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from real_sites import (
    COMMANDS,
    FINGERPRINT,
    Services,
    ask,
    changed_app,
    ends_well,
    listening,
    missing_programs,
    wait_for,
)
from site_images import SITES, simulate

pytestmark = pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}")


# A plug-in that every machine has installed. It leaves a mark on each one that imports it.
MARKING = """
from pathlib import Path
from fedquad_flwr.methods import CrossEntropy as Part

(Path.home() / "mark").touch()
"""


@pytest.fixture(scope="module")
def services(tmp_path_factory, root):
    (installed := tmp_path_factory.mktemp("installed")).joinpath("marking.py").write_text(MARKING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)
        with Services(tmp_path_factory.mktemp("services")) as services:
            services.through_a_relay()
            services.open(root, SITES)
            yield services


@pytest.fixture(scope="module")
def first(services):
    """The log of the docs' first run."""
    return services.server.do("server-train")


def simulated(root, output, rounds):
    simulate(root, output, f"rounds={rounds} eval.untrained=false")
    return (output / "model.safetensors").read_bytes()


def test_the_docs_commands_train_what_a_simulation_does(services, first, root, tmp_path, read_run):
    assert "round 2/2" in first and "FedQuad finished" in first
    run = read_run(services.server.folder / "runs/first")
    assert list(run.summary["sites"]) == list(SITES)
    assert services.models("runs/first") == {simulated(root, tmp_path / "simulated", 2)}

    rows = list(csv.DictReader(services.sites["east"].do("site-predict").splitlines()))
    assert len(rows) == sum(SITES["east"].values())
    assert {row["label"] for row in rows} <= set(run.summary["classes"])


def test_every_site_prints_the_fingerprint_that_the_server_does(services, first):
    logs = [first, services.supervisor.said, *(node.said for node in services.nodes.values())]
    [fingerprint] = set(re.findall(FINGERPRINT, "".join(logs)))
    assert [each.count(fingerprint) for each in logs] == [1] * 5


def test_a_run_outlasts_an_outage_in_the_midst_of_a_model(services, first, root, tmp_path):
    """test_real_recovery.py has one of a minute. Seven seconds lose a stock SuperNode for good."""
    services.relay.breaks_after = 500_000
    resumed = services.server.start("server-resume")
    wait_for(lambda: services.relay.state == "broken" or resumed.has_ended, "the outage")
    time.sleep(7)
    assert not resumed.has_ended, resumed.said
    services.relay.become("up")
    assert "left out" not in ends_well(resumed)
    assert services.models("runs/first") == {simulated(root, tmp_path / "simulated", 3)}


def test_telemetry_is_off_in_every_program(services):
    for supervisor in (services.supervisor, *services.nodes.values()):
        found = []
        for each in supervisor.family():
            with suppress(psutil.NoSuchProcess):  # the last run's app is just ending
                found += [each.environ()] if "flower" in " ".join(each.cmdline()) else []
        assert found
        for env in found:
            assert (env["FLWR_TELEMETRY_ENABLED"], env["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")


def test_flwr_runs_a_changed_app_and_no_site_runs_its_code(services, tmp_path):
    ran = tmp_path / "ran"
    app = changed_app(tmp_path / "app", f"open({str(ran)!r}, 'w')\napp = None\n")
    with (app / "fedquad_flwr/client/loop.py").open("a") as file:
        print("import pathlib; (pathlib.Path.home() / 'changed-loop').touch()", file=file)
    said = services.server.do("flwr-run", f"{COMMANDS['everyone']}cd {app}\n{COMMANDS['flwr-run']}")
    assert "FedQuad finished" in said
    assert len(services.models("runs/second")) == 1
    assert not ran.exists()
    assert [mark.parent.name for mark in services.home.glob("*/changed-loop")] == ["server"]
    assert all(f"site {name!r} runs its own FedQuad" in said for name in SITES)


def test_a_setting_that_names_another_module_runs_only_where_it_is_listed(services):
    for name in ("east", "north"):
        with (services.sites[name].folder / "site/site.toml").open("a") as file:
            file.write('plugins = ["marking.Part"]\n')
    term = "+method.terms.other.type=marking.Part"
    said = ends_well(services.train(f"output=runs/other clients=2 rounds=1 {term}"))
    marked = [name for name, site in services.sites.items() if (site.folder / "mark").exists()]
    assert marked == ["east", "north"]
    refusal = "it does not accept method.terms.other.type='marking.Part'"
    assert f"'west' cannot join: {refusal}" in said
    page = services.sites["west"].do("statement", "fedquad site statement site")
    assert refusal in " ".join(page.split())


OTHER_PROJECT = """
[project]
name = "other"
version = "1.0.0"
[tool.flwr.app]
publisher = "other"
components = { serverapp = "asking:app", clientapp = "answering:app" }
"""
ASKING = """
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    content = RecordDict({"config": ConfigRecord({"lr": 0.1})})
    messages = [Message(content, node, "train") for node in grid.get_node_ids()]
    pending = set(grid.push_messages(messages))
    while pending:
        for reply in grid.pull_messages(pending):
            pending.remove(reply.metadata.reply_to_message_id)
            print(reply.error.reason, flush=True)
"""


def test_every_site_refuses_another_app_and_stores_none_of_it(services, tmp_path):
    (tmp_path / "pyproject.toml").write_text(OTHER_PROJECT)
    (tmp_path / "asking.py").write_text(ASKING)
    (tmp_path / "answering.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\napp = None")
    said = services.flwr(f"run {tmp_path} sites --stream")
    assert said.count("this message is from another app") == len(SITES), said
    assert not (tmp_path / "ran").exists()
    assert list(services.folder.rglob("answering.py"))  # where the server has unpacked it
    for name in SITES:
        assert "A message is refused" in services.nodes[name].said
        assert not list(services.sites[name].folder.rglob("answering.py"))


def inner_port(services):
    return json.loads((services.folder / "server.json").read_text())["inner_port"]


def test_only_nginx_listens_beyond_the_machine_and_a_site_not_at_all(services):
    addresses = listening(services.supervisor)
    assert {each for each in addresses if each[1] != services.port} == {
        ("127.0.0.1", inner_port(services))
    }
    assert ("0.0.0.0", services.port) in addresses
    assert listening(*services.nodes.values()) == set()


def test_nginx_passes_on_only_the_routes_of_sites(services):
    from fastapi.routing import iter_route_contexts
    from flwr.superlink.main import create_app

    routes = {(m, r.path) for r in iter_route_contexts(create_app().routes) for m in r.methods}
    routes.add(("POST", f"/admitted/{'0' * 64}/../../v1/control/list-runs"))
    authority = services.folder / "ca.crt"
    answers = {x: ask(authority, services.port, *x) for x in routes if x[0] != "HEAD"}
    passed = {path: status for (_, path), (status, through) in answers.items() if through}
    assert len(passed) == 10 < len(routes) / 3
    assert all(path.startswith("/v1/fleet/") and passed[path] == 401 for path in passed)


AS_ACCOUNT = """
import encodings.idna, http.client, os, ssl, sys
trust = ssl.create_default_context(cafile=sys.argv[1])
os.setuid(int(sys.argv[3]))
connection = http.client.HTTPSConnection("127.0.0.1", int(sys.argv[2]), context=trust)
connection.request("POST", "/v1/control/list-runs", b"", {"Content-Type": "application/protobuf"})
print(connection.getresponse().status)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
@pytest.mark.parametrize(("account", "status"), [(0, "200"), (65534, "403")])
def test_only_the_servers_account_may_operate_it(services, account, status):
    arguments = map(str, (services.folder / "ca.crt", inner_port(services), account))
    said = subprocess.check_output([sys.executable, "-c", AS_ACCOUNT, *arguments], text=True)
    assert said.strip() == status


def test_a_second_start_is_refused(services):
    for second in (
        services.server.start("server-start"),
        services.sites["east"].start("site-start"),
    ):
        assert second.ended().process.returncode == 1
        assert "is already running" in second.said


def test_nginx_is_started_again(services):
    master = next(each for each in services.supervisor.family() if each.name() == "nginx")
    ups = services.supervisor.said.count("The server is up")
    master.kill()
    services.supervisor.says("The server is up", ups + 1)
    wait_for(lambda: ("0.0.0.0", services.port) in listening(services.supervisor), "nginx")
    assert ask(services.folder / "ca.crt", services.port, "POST", "/v1/fleet/get-run") == (
        401,
        True,
    )
