"""The server's list of sites changes, and running sites follow only when their operators agree."""

import re

import pytest
from real_sites import FINGERPRINT, Services, ends_well, missing_programs
from site_images import SITES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}"),
]


@pytest.fixture(scope="module")
def services(tmp_path_factory, root):
    with Services(tmp_path_factory.mktemp("pins")) as services:
        services.open(root, SITES)
        ends_well(services.train("rounds=1 eval.every=0"))
        yield services


def agree(services, said):
    """The operators of east and north pin the fingerprint that the server's has read out."""
    [fingerprint] = re.findall(FINGERPRINT, said)
    for name in ("east", "north"):
        services.sites[name].do("site-pin", FINGERPRINT=fingerprint)
    return fingerprint


def test_a_swapped_key_is_refused_until_it_is_pinned(services, root, read_run):
    """The server's operator puts a site of their own in the place of `west`."""
    server = services.server
    init = f"fedquad site init false --name west --invitation server/invitation --data {root}/west"
    said = server.do("swap", f"{init}\nfedquad server admit server false/west.pub --replace")
    server.start("impostor", "fedquad site start false").says("Connected to the server")
    services.nodes["west"].says("this site is not admitted")

    train = services.train("rounds=1 output=swapped").ended()
    assert train.process.returncode == 1
    assert "another key for 'west'" in train.said
    for name in ("east", "north"):
        assert "Refusing a list of sites" in services.nodes[name].said
    assert not list((server.folder / "swapped").glob("*.safetensors"))

    fingerprint = agree(services, said)
    ends_well(services.train("rounds=1 eval.every=0 output=agreed"))
    run = read_run(server.folder / "agreed")
    assert run.lines[0]["clients"] == [0, 1, 2]
    assert run.summary["secure_aggregation"]["fingerprint"] == fingerprint
    assert all(fingerprint in services.nodes[name].said for name in ("east", "north"))


def test_two_sites_go_on_after_the_third_is_removed(services, read_run):
    agree(services, services.server.do("remove", "fedquad server remove server west"))
    said = ends_well(services.train("rounds=1 eval.every=0 output=two"))
    assert "each can derive the other's update" in said
    assert list(read_run(services.server.folder / "two").summary["sites"]) == ["east", "north"]
    assert len(services.models("two")) == 1
