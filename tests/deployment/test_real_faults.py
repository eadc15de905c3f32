"""Faults with stock SuperNodes, and sites in networks of their own. Each test takes minutes."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from real_sites import Federation, Program, alive, changed_app, missing_programs, wait_for
from site_images import SITES, simulate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}"),
]

SERVER = "192.0.2.1"


@pytest.fixture
def faulty(tmp_path, root):
    app = changed_app(
        tmp_path / "app", Path(__file__).with_name("faulty_client_app.py").read_text()
    )
    with Federation(tmp_path, app=app) as federation:
        federation.open()
        for name in SITES:
            federation.add_site(name, root / name)
            federation.connect(name)
        yield federation


@pytest.fixture
def networks(tmp_path):
    """For the server and each site, the command that enters its network namespace."""
    if missing := missing_programs("unshare", "nsenter", "ip"):
        pytest.skip(f"needs {missing}")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    with ExitStack() as stack:
        pids, enter = {}, {}

        def ip(name, *commands):
            batch = "\n".join(commands)
            subprocess.run([*enter[name], "ip", "-batch", "-"], input=batch, text=True, check=True)

        for name in ("server", *SITES):
            command = ["unshare", "--net", "sh", "-c", "echo made && exec sleep 3600"]
            holder = Program(command, tmp_path, os.environ, tmp_path / f"{name}.log")
            stack.callback(holder.kill)
            holder.says("made")
            pids[name] = holder.process.pid
            enter[name] = ["nsenter", f"--net=/proc/{pids[name]}/ns/net"]
            ip(name, "link set lo up")
        ip("server", f"address add {SERVER}/32 dev lo")
        for number, name in enumerate(SITES, 2):
            own = f"192.0.2.{number}"
            ip("server", f"link add {name} type veth peer name wire netns {pids[name]}")
            ip("server", f"link set {name} up", f"route add {own} dev {name}")
            ip(name, f"address add {own}/24 dev wire", "link set wire up")
        yield enter


def test_separate_networks_and_a_restarted_superlink(networks, root, tmp_path):
    overrides = "clients=3 rounds=2 method=moon server=momentum"
    with Federation(tmp_path, SERVER, networks["server"]) as federation:
        federation.open()
        for name in SITES:
            site = federation.add_site(name, root / name, networks[name])
            federation.connect(name)
        knock = "exec 3<>/dev/tcp/$SERVER/{}"
        site.do("knock", knock.format(federation.ports["8443"]))
        closed = site.start("knock", knock.format(federation.ports["8000"])).ended()
        assert "Connection refused" in closed.said

        federation.run(overrides).says("round 1/2")
        superlink, *helpers = federation.superlink.family()
        superlink.kill()
        federation.superlink.ended()
        wait_for(lambda: not any(map(alive, helpers)), "the run to stop with its SuperLink")
        assert len(federation.lines()) == 1

        federation.start_superlink()
        resumed = federation.server.start("resume")
        resumed.says("FedQuad finished")
        assert "going on after round 1" in resumed.said
        simulate(root, tmp_path / "simulated", f"{overrides} eval.untrained=false")
        assert federation.models() == {(tmp_path / "simulated/model.safetensors").read_bytes()}
        assert [line["round"] for line in federation.lines()] == [1, 2]


def test_a_supernode_is_killed_and_restarted(faulty):
    east = faulty.sites["east"].folder
    (east / "hang").touch()
    run = faulty.run("clients=3 rounds=3 eval.every=0")
    wait_for((east / "hanging").exists, "the site to start training")
    faulty.nodes["east"].kill()
    (east / "hang").unlink()
    run.says("round 1: site 'east' is left out: its SuperNode has gone offline")
    faulty.connect("east")

    run.says("FedQuad finished")
    assert "site 'east' is back" in run.said
    assert [line["clients"] for line in faulty.lines()[::2]] == [[1, 2], [0, 1, 2]]
    assert len(faulty.models()) == 1


def test_a_site_hangs_and_comes_back(faulty):
    hang = faulty.sites["west"].folder / "hang"
    hang.touch()
    run = faulty.run("clients=3 rounds=4 eval.every=0 faults.round_timeout=30")
    run.says("site 'west' is away")
    hang.unlink()

    run.says("FedQuad finished")
    reasons = [line["missing"].get("2") for line in faulty.lines()]
    assert reasons[:3] == ["no answer in time", "no answer in time", "not connected"]
    assert "site 'west' is back" in run.said
    assert len(faulty.models()) == 1
