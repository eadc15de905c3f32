"""The set-up of docs/stock-supernodes.md, with TLS and node keys, on this machine."""

import csv
import shutil

import pytest
import real_sites
from real_sites import Federation, listening, missing_programs
from site_images import SITES, simulate

pytestmark = pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}")

FOR_SITES = {
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory, root):
    with Federation(tmp_path_factory.mktemp("federation")) as federation:
        federation.open()
        for name in SITES:
            federation.add_site(name, root / name)
            federation.connect(name)
        for node in federation.nodes.values():
            node.says("SuperNode ID")
        yield federation


def ask(federation, port, method, path):
    return real_sites.ask(federation.server.folder / "ca.crt", federation.ports[port], method, path)


@pytest.mark.slow
def test_three_sites_train_what_a_simulation_does(federation, root, tmp_path):
    overrides = "clients=3 rounds=1 method=moon"
    federation.run(overrides).says("FedQuad finished")
    simulate(root, tmp_path / "simulated", f"{overrides} eval.untrained=false")
    assert federation.models() == {(tmp_path / "simulated/model.safetensors").read_bytes()}
    assert list(federation.summary()["sites"]) == list(SITES)

    rows = list(csv.DictReader(federation.sites["east"].do("predict").splitlines()))
    assert len(rows) == sum(SITES["east"].values())
    assert {row["label"] for row in rows} <= set(federation.summary()["classes"])


def test_a_site_checks_its_data(federation):
    assert "dog" in federation.sites["east"].do("check")


def test_only_nginx_listens_beyond_the_machine(federation):
    assert listening(federation.nginx) == {("0.0.0.0", federation.ports["8443"])}
    assert listening(federation.superlink) == {("127.0.0.1", federation.ports["8000"])}
    assert {address for address, _ in listening(*federation.nodes.values())} == {"127.0.0.1"}


def test_nginx_passes_on_only_the_routes_of_sites(federation):
    from fastapi.routing import iter_route_contexts
    from flwr.superlink.main import create_app

    routes = {(m, r.path) for r in iter_route_contexts(create_app().routes) for m in r.methods}
    assert len(routes) > 3 * len(FOR_SITES)
    answers = {route: ask(federation, "8443", *route) for route in routes if route[0] != "HEAD"}
    passed = {route: status for route, (status, through) in answers.items() if through}
    assert passed == {("POST", path): 401 for path in FOR_SITES}


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/list-runs",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/get-run/../../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/v1/fleet/get-run%2f..%2f..%2fcontrol/list-runs",
        "/v1/control/list-runs/../../fleet/get-run",
        "/v1/control/list-runs?/v1/fleet/get-run",
        "//v1/fleet/get-run",
        "/v1/fleet/get-run/",
        "/V1/FLEET/GET-RUN",
    ],
)
def test_no_spelling_reaches_the_operators_side(federation, path):
    assert ask(federation, "8000", "POST", "/v1/control/list-runs") == (200, True)
    assert ask(federation, "8443", "POST", path) == (404, False)


@pytest.mark.slow
def test_a_stranger_with_the_certificate_can_neither_register_nor_connect(federation, root):
    stranger = federation.add_site("stranger", root / "east", register=False)
    (stranger.folder / ".flwr").mkdir()
    (stranger.folder / ".flwr/config.toml").write_text(
        f'[superlink.sites]\naddress = "127.0.0.1:{federation.ports["8443"]}"\n'
        f'root-certificates = "{stranger.folder}/ca.crt"\n'
    )
    refused = stranger.start("register").ended()
    assert refused.process.returncode != 0
    assert "404" in refused.said
    node = federation.connect("stranger").ended()
    assert "Failed to initialize the connection" in node.said
    assert "SuperNode ID" not in node.said


@pytest.mark.slow
def test_a_site_refuses_a_certificate_that_it_does_not_trust(federation, root, tmp_path):
    with Federation(tmp_path) as other:
        other.server.do("server-setup")
    site = federation.add_site("careful", root / "east")
    shutil.copy(other.server.folder / "ca.crt", site.folder)
    node = federation.connect("careful").ended()
    assert "CERTIFICATE_VERIFY_FAILED" in node.said
    assert "SuperNode ID" not in node.said
