"""The site's file, and the same keys in a SuperNode's --node-config."""

import random
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from fedquad_flwr.deployment.node_config import KEYS, SiteSettings, read_node_config
from fedquad_flwr.deployment.site_file import read_site_file, set_fingerprint, write_site_file
from fedquad_flwr.errors import FedQuadError


@pytest.fixture
def file(tmp_path):
    write_site_file(tmp_path, "north", "/srv/images")
    return tmp_path / "site.toml"


def test_a_new_file_has_the_safe_defaults(file):
    home = file.parent
    settings = read_site_file(home)
    assert settings == SiteSettings(Path("/srv/images"), home / "outputs", home, "north")
    assert not (settings.trusts_server or settings.single_updates or settings.plugins)


def test_every_commented_example_works(file):
    file.write_text(re.sub(r"(?m)^# (?=[\w-]+ = )", "", file.read_text()))
    settings = read_site_file(file.parent)
    assert (settings.plugins, settings.fewest_sites) == (("our_package.OurLoss",), 3)
    assert (settings.columns, settings.cover, settings.memory) == ({"label": "diagnosis"}, 5, 8)


def test_the_docs_list_every_key(request):
    page = (request.config.rootpath / "docs/site.md").read_text()
    assert set(re.findall(r"(?m)^\| `([\w-]+)` ", page.split("\n## ")[1])) == set(KEYS)


def test_any_name_and_path_stay_text(tmp_path):
    rng, letters = random.Random(0), "aé病 \"'\\\n\r\t#={}[]\x7f\x1b\u2028"
    for trial in range(50):
        name, data = ("".join(rng.choices(letters, k=12)) for _ in range(2))
        write_site_file(home := tmp_path / str(trial), name, f"/{data}")
        set_fingerprint(home, name)
        settings = read_site_file(home)
        assert (settings.name, settings.fingerprint) == (name, name)
        assert settings.data_path == Path("/", data)


def test_a_file_from_windows_reads_the_same(file):
    before = read_site_file(file.parent)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_site_file(file.parent) == before
    set_fingerprint(file.parent, "1234")
    assert read_site_file(file.parent) == replace(before, fingerprint="1234")


def test_relative_paths_start_at_the_sites_folder(file):
    file.write_text('data-path = "scans"\noutput = "models"')
    settings = read_site_file(file.parent)
    assert (settings.data_path, settings.output) == (file.parent / "scans", file.parent / "models")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"fewest_sites = 3", "'fewest-sites' must be meant"),
        (b"colour = 3", "'colour', none of site-name, data-path"),
        (b"trusts_server = true", "'trusts_server', none of"),
        (b'single-updates = "false"', "single-updates in its site.toml must be true or false"),
        (b"cover = true", "cover in its site.toml must be a whole number"),
        (b"cover = -1", "from 0"),
        (b'fewest-sites = "3"', "a whole number above 0, without quotes"),
        (b'weights = "C:\\Users\\me"', "not valid TOML: .* line"),
        (b'plugins = "mine.Loss"', "must be a list of names"),
        (b"threads = four", "not valid TOML: .* line"),
        (b'site-name = "twice"', "not valid TOML: .*site-name"),
        (b"# caf\xe9", "UTF-8"),
    ],
)
def test_a_mistake_is_named(file, line, reason):
    file.write_bytes(file.read_bytes() + line)
    with pytest.raises(FedQuadError, match=reason):
        read_site_file(file.parent)


def test_the_operators_lines_are_never_lost(file):
    file.write_text(before := file.read_text() + "cover = 0  # agreed with the board\n")
    file.chmod(0o600)
    with pytest.raises(FedQuadError, match="already exists"):
        write_site_file(file.parent, "south", "/elsewhere")
    set_fingerprint(file.parent, "first")
    set_fingerprint(file.parent, "second")
    assert file.read_text().replace('fingerprint = "second"\n', "") == before
    assert tomllib.loads(file.read_text())["fingerprint"] == "second"
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_folder_without_a_file_says_how_to_make_one(tmp_path):
    with pytest.raises(FedQuadError, match="fedquad site init"):
        read_site_file(tmp_path)


def test_supernodes_that_share_an_output_have_a_home_each(tmp_path):
    configs = [{"data-path": path, "output": str(tmp_path), "cover": 0} for path in "aba"]
    first, second, again = map(read_node_config, configs)
    assert first.home == again.home != second.home
    assert first.home.parent == tmp_path and first.home.name.startswith(".site-")
    assert first.trusts_server and first.cover == 0
