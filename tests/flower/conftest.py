import os
import socket
import uuid
from contextlib import suppress

import psutil
import pytest


@pytest.fixture
def free_port():
    def pick():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return str(probe.getsockname()[1])

    return pick


@pytest.fixture
def offspring(monkeypatch):
    """Lists the live processes that this test started, daemons too, and ends them afterwards."""
    mark = uuid.uuid4().hex
    monkeypatch.setenv("FEDQUAD_TEST_MARK", mark)
    monkeypatch.setenv("SPT_NOENV", "1")  # Ray's process titles would overwrite the environment

    def alive():
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FEDQUAD_TEST_MARK") == mark
            and process.pid != os.getpid()
        ]

    yield alive
    left = alive()
    for process in left:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(left, 5)
