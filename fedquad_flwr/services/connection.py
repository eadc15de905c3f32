"""The connection `sites` in Flower's config.toml, by which `flwr run . sites` finds the server."""

import logging
from itertools import count
from pathlib import Path

import tomlkit
from filelock import FileLock
from tomlkit.exceptions import TOMLKitError

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.flower.control import config_file

log = logging.getLogger(__name__)

NAME = "sites"


def register_connection(authority: Path, port: int, take_name: bool) -> None:
    """Point the connections that trust this `authority` to the SuperLink's port.

    With `take_name`, `sites` becomes one of them, and another server's connection of that name is
    kept under a new one. The user's other lines and comments stay as they are.
    """
    path, default = config_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        path = path.resolve()
        try:
            text = path.read_bytes().decode() if path.exists() else default
            document = tomlkit.parse(text)
            known = document.unwrap().get("superlink", {}).items()
        except (TOMLKitError, UnicodeDecodeError, AttributeError) as error:
            raise FedQuadError(f"Flower's {path} cannot be read ({error}): mend it") from error
        known = {name: each for name, each in known if isinstance(each, dict)}
        entry = {"address": f"127.0.0.1:{port}", "root-certificates": str(authority)}
        ours = [name for name in known if known[name].get("root-certificates") == str(authority)]
        connections = document.setdefault("superlink", tomlkit.table(is_super_table=True))
        for name in ours:
            connections[name]["address"] = entry["address"]
        if NAME not in ours and (take_name or NAME not in known):
            if NAME in known:
                spare = next(name for n in count(2) if (name := f"{NAME}_{n}") not in known)
                connections[spare] = known[NAME]
                log.warning("Flower's earlier connection `%s` is now named `%s`.", NAME, spare)
            connections[NAME] = entry
        if document.as_string() != text:
            mode = path.stat().st_mode if path.exists() else 0o600
            write_atomically(path, document.as_string())
            path.chmod(mode)
