"""Every name of Flower's and Ray's that we rely on and that they don't document.

They are checked before a run starts. Otherwise a renamed one would kill one of the simulation's
threads, and leave the others waiting for it.
"""

import inspect
import sys
import threading
from importlib.metadata import version
from pkgutil import resolve_name

from fedquad_flwr.errors import FedQuadError

_RUNTIME = "flwr.server.superlink.fleet.vce.vce_api:"
_STATE = "flwr.server.superlink.linkstate:"

# Each name, with the required parameters of a function that we call or stand in for.
REPLACED = {
    f"{_RUNTIME}run_api": (
        "app_fn backend_fn nodes_mapping state_factory node_info_stores f_stop metrics"
    ),
    "ray._private.node:Node.start_api_server": "",
    "ray._private.node:Node.start_monitor": "",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": "",
}
USED_IN_SIMULATION = {
    f"{_RUNTIME}start_vce": "",
    f"{_RUNTIME}worker": "messageins_queue messageres_queue node_info_store backend f_stop metrics",
    f"{_STATE}LinkStateFactory.state": "",
    f"{_STATE}InMemoryLinkState.get_message_ins": "self node_id limit",
    f"{_STATE}InMemoryLinkState.store_message_res": "self message",
    "flwr.superlink.grid:InMemoryGrid": "",
}
USED_ALWAYS = {
    "flwr.common.constant:ErrorCode.MESSAGE_UNAVAILABLE": "",
    "flwr.common.constant:ErrorCode.NODE_UNAVAILABLE": "",
}
# The names that a function's own code must go on using.
MENTIONS = {
    f"{_RUNTIME}start_vce": ("run_api", "backend_config"),
    f"{_RUNTIME}worker": ("get", "put", "process_message"),
}
_IMPORTING = threading.Lock()  # both apps check, and two threads can't import Ray at once


def simulating() -> bool:
    """Flower loads this package only to run a simulation."""
    return "flwr.simulation" in sys.modules


def check_private_names() -> None:
    names = USED_ALWAYS | (REPLACED | USED_IN_SIMULATION if simulating() else {})
    for name, parameters in names.items():
        with _IMPORTING:
            change = _change(name, parameters.split())
        if change:
            package = name.partition(".")[0]
            raise FedQuadError(
                f"{name.replace(':', '.')} {change} in {package} {version(package)}: install the "
                "release that FedQuad asks for, with `pip install 'flwr[simulation]==1.42.*'`"
            )


def _change(name: str, parameters: list[str]) -> str | None:
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError):
        return "is missing"
    if parameters:
        taken = inspect.signature(found).parameters.values()
        if [each.name for each in taken if each.default is each.empty] != parameters:
            return "takes other parameters"
    for word in MENTIONS.get(name, ()):
        code = inspect.unwrap(found).__code__
        if word not in code.co_names + code.co_cellvars:
            return f"no longer uses {word}"
    return None
