"""`init`, `admit`, `remove` and `pin`, which need nothing to be running."""

import json
import random
import socket
import stat
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography import x509

from fedquad_flwr.deployment.site_file import read_site_file
from fedquad_flwr.privacy.keys import SiteKey, fingerprint
from fedquad_flwr.services.folders import only_start


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def admitted(server):
    return json.loads((server / "admitted.json").read_text())


def test_keys_are_private_and_the_files_that_travel_hold_none(server, new_site):
    new_site("north")
    travelling = (server / "invitation").read_text() + Path("north/north.pub").read_text()
    keys = [*server.glob("*.key"), *Path("north").glob("*.key")]
    assert len(keys) == 4
    for key in keys:
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
        assert stat.S_IMODE(key.parent.stat().st_mode) == 0o700
    assert "PRIVATE" not in travelling
    assert Path("north/site.key").read_text().strip() not in travelling


def test_init_twice_loses_nothing(fedquad, server, new_site):
    new_site("north")
    fedquad("server admit server north/north.pub")
    with Path("north/site.toml").open("a") as file:
        file.write("threads = 2\n")
    before = [contents(each) for each in (server, "north", "flwr")]
    fedquad("server init server --host 127.0.0.1")
    new_site("north")
    assert "holds the site 'north'" in new_site("north", "south", code=1)
    assert [contents(each) for each in (server, "north", "flwr")] == before


def test_a_moved_server_keeps_its_authority_and_its_earlier_names(fedquad, server):
    authority = (server / "ca.crt").read_text()
    fedquad("server init server --host FL.example.org --port 9443")
    assert "[2001:db8::1]:9443" in fedquad("server init server --host 2001:db8::1")
    assert json.loads((server / "invitation").read_text())["certificate"] == authority
    issued = x509.load_pem_x509_certificate((server / "server.crt").read_bytes())
    issued.verify_directly_issued_by(root := x509.load_pem_x509_certificate(authority.encode()))
    names = issued.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"fl.example.org", "2001:db8::1"} <= {str(each.value) for each in names}
    assert min(x.not_valid_after_utc for x in (issued, root)) > datetime(9000, 1, 1, tzinfo=UTC)
    with only_start(server, "server"):
        assert "is running" in fedquad("server init server --host other.example.org", code=1)


@pytest.mark.parametrize(
    "host", ["https://a.org", "a.org:8443", "a b", "", "0.0.0.0", "1.2.3", "a;"]
)
def test_a_host_that_is_none_is_refused(fedquad, host):
    assert "--host" in fedquad("server init server", f"--host={host}", code=1)
    assert not Path("server").exists()


def test_a_folder_that_others_use_is_not_closed(fedquad, tmp_path):
    tmp_path.chmod(0o755)
    assert "in use for other things" in fedquad("server init . --host a.org", code=1)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_admit_keeps_the_masking_keys_and_prints_their_fingerprint(fedquad, server, new_site):
    for name in ("north", "east"):
        new_site(name)
    keys = {name: SiteKey.at(Path(name, "site.key")).public for name in ("north", "east")}
    assert fingerprint(keys) in fedquad("server admit server north/north.pub east/east.pub")
    assert fingerprint(keys) in fedquad("server admit server north/north.pub")
    assert admitted(server) == keys
    assert fingerprint({"east": keys["east"]}) in fedquad("server remove server north")
    assert list(admitted(server)) == ["east"]
    assert "Admitted: east" in fedquad("server remove server north", code=1)


def test_a_name_has_one_key_and_a_key_one_name(fedquad, server, new_site):
    new_site("north")
    new_site("other", "north")
    fedquad("server admit server north/north.pub")
    before = admitted(server)
    assert "--replace" in fedquad("server admit server other/north.pub", code=1)
    Path("copy.pub").write_text(Path("north/north.pub").read_text().replace('"north"', '"south"'))
    assert "a key of the admitted site 'north'" in fedquad("server admit server copy.pub", code=1)
    assert admitted(server) == before
    fedquad("server admit server other/north.pub --replace")
    assert admitted(server) == {"north": SiteKey.at(Path("other/site.key")).public}


def test_a_file_that_is_cut_short_or_the_wrong_one_is_refused(fedquad, server, new_site):
    new_site("north")
    whole, rng = Path("north/north.pub").read_bytes(), random.Random(0)
    wrong = [
        (server / "invitation").read_bytes(),
        Path("north/node.key").read_bytes(),
        b"\xff",
        b"[]",
    ]
    for content in (*wrong, *(whole[: rng.randrange(len(whole) - 1)] for _ in range(10))):
        Path("bad.pub").write_bytes(content)
        assert "bad.pub is not a SITE.pub" in fedquad("server admit server bad.pub", code=1)
    line = "site init east --name east --data images --invitation north/north.pub"
    assert "is not an invitation" in fedquad(line, code=1)
    assert not Path("east").exists() and not (server / "admitted.json").exists()


def test_any_name_stays_text(fedquad, server, new_site):
    rng = random.Random(0)
    names = {"a" + "".join(rng.choices("'\"$`{}#=,;%* 猫é", k=8)) + "z" for _ in range(6)}
    for number, name in enumerate(names):
        new_site(f"site{number}", name)
        assert read_site_file(Path(f"site{number}")).name == name
    fedquad("server admit server", *map(str, Path().glob("site*/*.pub")))
    assert set(admitted(server)) == names


@pytest.mark.parametrize("name", ["", "../up", "a/b", "a\nb", "\x1b[2J", " a", "-a", "a" * 61])
def test_a_name_that_is_no_file_name_is_refused(new_site, name):
    assert "a site's name" in new_site("site", name, code=1)
    assert not Path("site").exists()


def test_pin_takes_a_fingerprint_as_it_is_read_out(fedquad, new_site):
    new_site("north")
    fedquad("site pin north k7qd 2mxa v4tr h6bn e3ws")
    assert "is no fingerprint" in fedquad("site pin north K7QD-2MXA", code=1)
    assert read_site_file(Path("north")).fingerprint == "K7QD-2MXA-V4TR-H6BN-E3WS"


OWN_CONFIG = """\
# My connections
[superlink]
default = "local"

[superlink.sites]
address = "127.0.0.1:8000"
root-certificates = "/old/ca.crt"

[superlink.local]  # for simulations
address = ":local:"
"""


def test_the_users_own_connections_stay(fedquad, tmp_path):
    config = tmp_path / "flwr/config.toml"
    config.parent.mkdir()
    config.write_text(OWN_CONFIG)
    assert "sites_2" in fedquad("server init server --host a.org")
    before, after = (tomllib.loads(x)["superlink"] for x in (OWN_CONFIG, config.read_text()))
    assert after.pop("sites")["root-certificates"] == str(tmp_path / "server/ca.crt")
    assert after == {"sites_2": before.pop("sites"), **before}
    assert "# My connections" in config.read_text() and "# for simulations" in config.read_text()

    config.write_text("[broken")
    assert "config.toml cannot be read" in fedquad("server init server --host a.org", code=1)
    assert config.read_text() == "[broken"


def test_a_new_config_keeps_flwrs_own_default(server):
    connections = tomllib.loads(Path("flwr/config.toml").read_text())["superlink"]
    assert connections["default"] == "local" and {"local", "sites"} <= set(connections)


def test_a_missing_nginx_and_a_taken_port_are_one_error_each(fedquad, server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        fedquad(f"server init server --host 127.0.0.1 --port {other.getsockname()[1]}")
        monkeypatch.setattr("shutil.which", lambda *_, **__: "nginx")
        assert "cannot listen on port" in fedquad("server start server", code=1)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    [line] = fedquad("server start server", code=1).splitlines()
    assert "needs nginx" in line


def test_train_says_at_once_what_is_missing(fedquad, server, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.services.train.STARTS_WITHIN", 0.1)
    assert "holds no server" in fedquad("server train images", code=1)
    assert "there is no setting 'roundz'" in fedquad("server train server roundz=2", code=1)
    assert "is not a run" in fedquad("server train server resume=images", code=1)
    assert "is not running" in fedquad("server train server", code=1)
    with only_start(server, "server"):
        assert "has admitted 0" in fedquad("server train server", code=1)
    assert not (server / "submissions").exists() and not Path("outputs").exists()
