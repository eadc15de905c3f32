"""The operator's side of a SuperLink on this machine: its nodes, its runs and their logs."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.cli.constant import DEFAULT_FLOWER_CONFIG_TOML, FLOWER_CONFIG_FILE
from flwr.common.serde import user_config_from_proto, user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.utils import get_flwr_home

from fedquad_flwr import __version__
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.private_names import USED_BY_THE_OPERATOR, check_private_names

MOST_RUNS = 1000  # of one SuperLink, the newest that are looked at
COLOUR = re.compile(r"\x1b\[[\d;]*m")
PREFIX = re.compile(r"^INFO *: {6}")
FLOWERS_OWN = ("Start `flwr-serverapp` process", "Successfully installed fedquad to ")

# The app that `fedquad server` submits only names the installed FedQuad, so it needs no checkout.
PROJECT = f"""
[project]
name = "fedquad"
version = "{__version__}"

[tool.flwr.app]
publisher = "fedquad"
components = {{ serverapp = "installed_app:server", clientapp = "installed_app:client" }}
config = {{ submission = "" }}
"""
APP = """
from fedquad_flwr.flower.server import build_server_app

server = build_server_app()
"""


class NoAnswer(FedQuadError):
    """The SuperLink is not there, or did not do as it was asked."""


class KeyWasRemoved(FedQuadError):
    """A SuperLink that keeps its state in memory never registers one key twice."""


class Node(NamedTuple):
    id: int
    name: str
    key: bytes  # as PEM
    online: bool


class RunState(NamedTuple):
    id: int
    outcome: str  # "completed", "failed" or "stopped"; empty until the run has ended
    details: str

    @property
    def has_ended(self) -> bool:
        return bool(self.outcome)


def config_file() -> tuple[Path, str]:
    """The path of `flwr`'s list of connections, and what `flwr` writes there at first."""
    return get_flwr_home() / FLOWER_CONFIG_FILE, DEFAULT_FLOWER_CONFIG_TOML


class Control:
    def __init__(self, authority: Path, port: int) -> None:
        check_private_names(USED_BY_THE_OPERATOR)
        address, trusted = f"127.0.0.1:{port}", authority.read_bytes()
        self._client = ControlHttpClient.from_server_address(address, False, trusted, [])

    def close(self) -> None:
        self._client.close()

    def nodes(self) -> list[Node]:
        return [
            Node(each.node_id, each.name, each.public_key, each.status == "online")
            for each in self._nodes_ever()
            if each.status != "unregistered"
        ]

    def register(self, name: str, key: bytes) -> None:
        if any(each.public_key == key for each in self._nodes_ever()):
            raise KeyWasRemoved
        with _asking():
            self._client.RegisterNode(api.RegisterNodeRequest(public_key=key, name=name))

    def unregister(self, node: int) -> None:
        with _asking():
            self._client.UnregisterNode(api.UnregisterNodeRequest(node_id=node))

    def runs(self) -> dict[str, RunState]:
        """By the name of their submission. That of a run from `flwr run` is its id."""
        with _asking():
            found = self._client.ListRuns(api.ListRunsRequest(limit=MOST_RUNS)).run_dict
        return {
            str(user_config_from_proto(run.override_config).get("submission", number)): RunState(
                number, run.status.sub_status, run.status.details
            )
            for number, run in found.items()
        }

    def submit(self, name: str) -> int:
        config = user_config_to_proto({"submission": name})
        with _asking():
            request = api.StartRunRequest(fab=_bundle(), override_config=config)
            return self._client.StartRun(request).run_id

    def stop(self, run: int) -> None:
        with _asking():
            self._client.StopRun(api.StopRunRequest(run_id=run))

    def log_lines(self, run: int) -> Iterator[str]:
        """The run's log from its start, without Flower's colours, until the run has ended."""
        request, rest = api.StreamLogsRequest(run_id=run), ""
        with _asking():
            for _ in range(2):  # a stream misses lines that arrive just as the run ends
                for part in self._client.StreamLogs(request):
                    request.after_timestamp = part.latest_timestamp
                    *lines, rest = (rest + part.log_output).split("\n")
                    plain = (PREFIX.sub("", COLOUR.sub("", line)) for line in lines)
                    yield from (line for line in plain if not line.startswith(FLOWERS_OWN))

    def _nodes_ever(self) -> list[Any]:
        with _asking():
            return list(self._client.ListNodes(api.ListNodesRequest()).nodes_info)


@cache
def _bundle() -> Fab:
    files = {"pyproject.toml": PROJECT.encode(), "installed_app.py": APP.encode()}
    content, _ = build_fab_from_files(files)
    return Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise NoAnswer(f"the SuperLink did not answer: {error}") from error
