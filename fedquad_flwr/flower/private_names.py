"""Every name of Flower's and Ray's that we rely on and that they don't document.

They are checked before a run, a site or a SuperLink starts. Otherwise a renamed one would kill a
thread, and leave the others waiting for it.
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
_NODE = "flwr.supernode.start_client_internal:"
_CONNECTION = "flwr.supernode.fleet_http_connection:"
USED_AT_A_SITE = {
    f"{_NODE}start_client_internal": "state_factory server_address node_config",
    f"{_NODE}_init_connection": "server_address insecure",
    f"{_NODE}_pull_and_store_message": "",
    f"{_NODE}_push_messages": "",
    f"{_NODE}_insert_message": "msg state store",
    f"{_CONNECTION}http_request_response": "server_address insecure",
    "flwr.supercore.inflatable.inflatable_utils:pull_and_inflate_object_from_tree": (
        "object_tree pull_object_fn confirm_object_received_fn"
    ),
    "flwr.supercore.object_store.in_memory_object_store:InMemoryObjectStore.clear": "self",
    "flwr.supercore.run:RunNotRunningException": "",
}
_FLEET = "flwr.superlink.servicer.fleet.fleet_handlers:"
_APP = "flwr.superlink.servicer.runtime.runtime_handlers:"
USED_BY_THE_SUPERLINK = {
    "flwr.superlink.cli.flower_superlink:_parse_superlink_lifespan_config": "",
    "flwr.superlink.cli.flower_superlink:SuperLinkLifespan": "",
    "flwr.superlink.main:create_app": "",
    "flwr.superlink.routers.fleet.node_auth:authenticate_node": "request",
    "flwr.supercore.constant:TASK_TOKEN_HEADER": "",
    "flwr.supercore.dependencies.task:authenticate_task": "request token state",
    "flwr.supercore.error.http:http_error_translator": "request call_next",
    "flwr.supercore.inflatable.inflatable_object:iterate_object_tree": "tree",
    "flwr.supercore.protobuf.translation:PROTOBUF_REQUEST_TYPES": "",
    f"{_STATE}InMemoryLinkState.__init__": "self federation_manager object_store",
    f"{_FLEET}activate_node": "request state",
    f"{_FLEET}send_node_heartbeat": "request state",
    f"{_FLEET}pull_messages": "request state store",
    f"{_FLEET}pull_object": "request state",
    f"{_FLEET}confirm_message_received": "request state store",
    f"{_FLEET}push_messages": "request state",
    f"{_FLEET}push_object": "request state",
    f"{_APP}get_nodes": "request state task",
    f"{_APP}push_messages": "request state task",
    f"{_APP}push_object": "request state task",
    f"{_APP}pull_messages": "request state task",
    f"{_APP}pull_object": "request state task",
    f"{_APP}confirm_message_received": "request state task",
}
USED_BY_THE_OPERATOR = {
    "flwr.cli.build:build_fab_from_files": "files",
    "flwr.cli.constant:DEFAULT_FLOWER_CONFIG_TOML": "",
    "flwr.cli.constant:FLOWER_CONFIG_FILE": "",
    "flwr.common.serde:user_config_from_proto": "",
    "flwr.common.serde:user_config_to_proto": "",
    "flwr.proto.control_pb2:StartRunRequest": "",
    "flwr.proto.fab_pb2:Fab": "",
    "flwr.supercore.control:ControlHttpClient": "",
    "flwr.supercore.utils:get_flwr_home": "",
}
# The names that a function's own code must go on using.
MENTIONS = {
    f"{_RUNTIME}start_vce": ("run_api", "backend_config"),
    f"{_RUNTIME}worker": ("get", "put", "process_message"),
    f"{_NODE}_init_connection": ("http_request_response",),
    f"{_NODE}_pull_and_store_message": ("get_run", "create_task", "store_message"),
    f"{_NODE}_push_messages": ("get_messages_legacy", "get_message_processing_duration"),
    f"{_CONNECTION}http_request_response": ("make_simple_http_retry_invoker", "invoke"),
    f"{_STATE}InMemoryLinkState.__init__": (
        "nodes",
        "message_ins_store",
        "message_ins_id_to_message_res_id",
    ),
}
_IMPORTING = threading.Lock()  # both apps check, and two threads can't import Ray at once


def simulating() -> bool:
    """Flower loads this package only to run a simulation."""
    return "flwr.simulation" in sys.modules


def check_private_names(names: dict[str, str] | None = None) -> None:
    """Those given, or else those of the two apps."""
    names = names or USED_ALWAYS | (REPLACED | USED_IN_SIMULATION if simulating() else {})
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
