"""Starting Ray on this machine, or joining a cluster."""

import logging
import os
import re
import signal
import tempfile
import threading
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.hardware import cores

# A socket's path may have 107 bytes, of which Ray's own folders and names take about 70.
FIT_FOR_SOCKETS = re.compile(r"[\w./-]{1,30}", re.ASCII)


def start_ray(address: str | None, init_args: dict[str, Any]) -> None:
    """`init_args` are Flower's arguments for `ray.init`."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # Ray's coming default
    options: dict[str, Any] = {"logging_level": logging.ERROR} | init_args
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if address:
        _join(address, {k: value for k, value in options.items() if not k.startswith("num_")})
    else:
        _start_here({"num_cpus": cores()} | options)  # Ray's own count ignores affinity
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in, which dumps a stack


def _join(address: str, options: dict[str, Any]) -> None:
    try:
        ray.init(address, **options)
    except ConnectionError as error:
        raise FedQuadError(f"no Ray cluster answers at runtime.ray_address={address}") from error


def _start_here(options: dict[str, Any]) -> None:
    # The API server asks the cloud metadata address where it runs, even with usage reports off.
    # Neither it nor the autoscaler is of use on one machine, which "local" makes sure this is.
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # listen on loopback alone
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_TMPDIR=_scratch()),
    ):
        try:
            ray.init("local", include_dashboard=False, **options)
        except Exception as error:  # Ray has no type for a start that takes too long
            if "timed out during startup" not in str(error):
                raise
            raise FedQuadError(
                "Ray did not start in time, as happens on a very busy machine: try again"
            ) from error


def _scratch() -> str:
    """The temporary folder, by a name under which Ray can make its sockets."""
    folder = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
    if FIT_FOR_SOCKETS.fullmatch(str(folder)):
        return str(folder)
    if not Path("/proc/self/fd").is_dir():
        return "/tmp"  # Ray's own choice on macOS
    # Linux has a short name for whatever a process holds open, so Ray's logs stay in the folder.
    folder.mkdir(parents=True, exist_ok=True)
    return str(Path("/proc/self/fd").resolve() / str(os.open(folder, os.O_RDONLY)))
