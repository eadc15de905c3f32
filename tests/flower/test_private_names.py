"""A Flower or Ray that has renamed something is refused by that name, before anything starts."""

import re
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import flwr.simulation  # noqa: F401
import pytest
from flwr.server.superlink.fleet.vce import vce_api

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower import private_names, server

LISTS = [each for name, each in vars(private_names).items() if re.match("USED_|REPLACED", name)]
NAMES = {name: parameters for each in LISTS for name, parameters in each.items()}
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}
PUBLIC |= {"flwr.serverapp.exception", "flwr.simulation"}

RENAMED = """
import sys
from flwr.server.superlink.linkstate import InMemoryLinkState, LinkState
from fedquad_flwr.cli import main
for owner in (InMemoryLinkState, LinkState):
    owner.store_reply = owner.store_message_res
    del owner.store_message_res
sys.exit(main(["train", "rounds=1"]))
"""


@pytest.mark.parametrize("name", [name for name in NAMES if "__" not in name])
def test_each_missing_name_is_named(name, monkeypatch):
    [names] = (each for each in LISTS if name in each)
    private_names.check_private_names(names)
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    owner = resolve_name(f"{module}:{'.'.join(owners)}")
    for each in getattr(owner, "__mro__", [owner]):
        if last in vars(each):
            monkeypatch.delattr(each, last)
    with pytest.raises(FedQuadError, match=f"{path} is missing in (flwr|ray) "):
        private_names.check_private_names({name: ""})


@pytest.mark.parametrize(
    ("name", "words"),
    [("worker", "takes other parameters"), ("start_vce", "no longer uses run_api")],
)
def test_a_changed_function_is_named(name, words, monkeypatch):
    monkeypatch.setattr(vce_api, name, lambda other: None)
    monkeypatch.setattr(server, "log_through_flower", lambda: None)
    with pytest.raises(FedQuadError, match=f"vce_api.{name} {words}"):
        server.build_server_app()(None, SimpleNamespace(run_config={}))


def test_the_command_fails_by_name_and_does_not_hang(command, tmp_path):
    code, log = command(sys.executable, "-c", RENAMED, cwd=tmp_path)
    assert code == 1 and "store_message_res is missing" in log and "Traceback" not in log, log


def test_the_list_has_every_private_name_that_the_source_imports_or_patches():
    source = "".join(path.read_text() for path in Path(server.__file__).parent.glob("*.py"))
    imports = re.findall(r"from ((?:flwr|ray)\S*) import (\w+)", source)
    used = {f"{module}.{name}" for module, name in imports if module not in PUBLIC}
    used |= set(re.findall(r'patch\("([\w.]+)"', source))
    used |= {f"{vce_api.__name__}.{name}" for name in re.findall(r"vce_api\.(\w+)", source)}
    listed = [f"{name.replace(':', '.')}." for name in NAMES]
    assert len(used) >= 6
    assert [name for name in used if not any(e.startswith(f"{name}.") for e in listed)] == []
