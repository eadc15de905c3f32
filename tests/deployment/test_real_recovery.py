"""What befalls a run of `fedquad server` and three sites, and how it ends with nobody's help."""

import json
import signal
import time

import pytest
from real_sites import Services, alive, ends_well, missing_programs, wait_for
from site_images import SITES, simulate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}"),
]

ROUNDS = 12
OVERRIDES = f"rounds={ROUNDS} eval.every=0 method=moon server=momentum"


@pytest.fixture(scope="module")
def services(tmp_path_factory, root):
    with Services(tmp_path_factory.mktemp("recovery")) as services:
        services.through_a_relay()
        services.open(root, SITES)
        yield services


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, root):
    """The model of a simulation, in which nothing fails."""
    output = tmp_path_factory.mktemp("simulated")
    simulate(root, output, f"{OVERRIDES} eval.untrained=false")
    return (output / "model.safetensors").read_bytes()


def under_way(services, output, overrides=OVERRIDES):
    """The command of a run that has done its first round."""
    train = services.train(f"{overrides} output={output}")
    metrics = services.server.folder / output / "metrics.jsonl"
    wait_for(lambda: train.has_ended or metrics.exists(), "the first round")
    assert not train.has_ended, train.said
    return train


def test_an_outage_of_a_minute_costs_nothing(services, undisturbed):
    train = under_way(services, "outage")
    for state in ("broken", "silent"):
        services.relay.become(state)
        time.sleep(30)
    assert not train.has_ended, train.said
    services.relay.become("up")
    ends_well(train)
    assert services.models("outage") == {undisturbed}
    assert f"port {services.relay.port} of localhost cannot be" in services.nodes["east"].said


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_run_goes_on_after_the_server_restarts(services, undisturbed, number):
    """With SIGKILL, nobody waits at the server either: it is as if the machine had lost power."""
    train = under_way(services, number.name)
    programs = services.supervisor.family()
    if number == signal.SIGKILL:
        train.kill()
    services.supervisor.signal(number)
    wait_for(lambda: not any(map(alive, programs)), "the server's programs to end")
    summary = services.server.folder / number.name / "summary.json"
    assert json.loads(summary.read_text())["status"] == "running"

    services.start_server()
    if number == signal.SIGKILL:
        wait_for(lambda: json.loads(summary.read_text())["status"] != "running", "the run's end")
    else:
        ends_well(train)
        assert "going on after round" in train.said
    assert services.models(number.name) == {undisturbed}


def test_a_run_goes_on_after_the_superlink_crashes(services, undisturbed):
    """A second command follows the run too, as after a lost SSH session."""
    train = under_way(services, "crash")
    module = ["fedquad_flwr.services.superlink"]
    next(each for each in services.supervisor.family() if each.cmdline()[3:4] == module).kill()
    second = services.train("resume=crash")
    ends_well(train)
    ends_well(second)
    assert "going on after round" in train.said and "going on after round" in second.said
    assert services.models("crash") == {undisturbed}


def test_a_run_goes_on_without_a_site_that_gets_sigterm(services, read_run):
    train = under_way(services, "left")
    node = services.nodes["west"]
    programs = node.family()
    node.signal(signal.SIGTERM)
    assert node.ended().process.returncode == 0
    assert not any(map(alive, programs))
    ends_well(train)
    lines = read_run(services.server.folder / "left").lines
    assert len(lines) == ROUNDS
    assert (lines[0]["clients"], lines[-1]["clients"]) == ([0, 1, 2], [0, 1])

    services.reconnect("west")
    ends_well(services.train("resume=left"))
    assert len(services.models("left")) == 1


def test_a_site_whose_process_is_killed_comes_back_by_itself(services, read_run):
    train = under_way(services, "killed", "rounds=1000 eval.every=0")
    services.nodes["north"].family()[-1].kill()
    services.nodes["north"].says("will be started again")
    run = read_run(services.server.folder / "killed")
    before = len(run.lines)
    wait_for(lambda: any(len(x["clients"]) == 3 for x in run.lines[before + 1 :]), "all three")
    train.signal(signal.SIGINT)
    train.ended()


def test_ctrl_c_stops_a_run_which_then_resumes(services, read_run):
    train = under_way(services, "long", "rounds=1000 eval.every=0")
    train.signal(signal.SIGINT)
    assert train.ended().process.returncode == 130
    assert "can be resumed" in train.said
    assert services.newest_run()["status"] == "finished:stopped"

    run = read_run(services.server.folder / "long")
    rounds = len(run.lines) + 2
    ends_well(services.train(f"resume=long rounds={rounds}"))
    assert [line["round"] for line in run.lines] == list(range(1, rounds + 1))


def test_flwr_stop_ends_the_sites_work_and_the_next_run_is_served(services, undisturbed):
    train = services.train("rounds=1 local.epochs=100000 output=endless")
    train.says("3 clients")
    time.sleep(5)
    services.flwr(f"stop {services.newest_run()['run-id']} sites")
    assert train.ended().process.returncode == 1
    assert "stopped" in train.said
    for node in services.nodes.values():
        node.says("the work on it is dropped")

    ends_well(services.train(f"{OVERRIDES} output=next"))
    assert services.models("next") == {undisturbed}
    wait_for(lambda: not list((services.folder / "submissions").iterdir()), "no run to be left")
