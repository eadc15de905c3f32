"""A site says why it cannot connect. The server here is the real gate, over TLS."""

import socket
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn

from fedquad_flwr.services import gate
from fedquad_flwr.services.diagnosis import why_not_connected
from fedquad_flwr.services.enrolment import read_invitation, read_public_site
from fedquad_flwr.services.server_folder import ServerFolder


@pytest.fixture
def why(server, new_site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    new_site("north")
    tls = {"ssl_certfile": server / "server.crt", "ssl_keyfile": server / "server.key"}
    app = gate.Gate(None, ServerFolder(server))
    running = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, **tls))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        invitation = replace(read_invitation(server / "invitation"), port=listener.getsockname()[1])
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        site = read_public_site(Path("north/north.pub"))
        yield lambda **changes: why_not_connected(replace(invitation, **changes), site)
        running.should_exit = True
        thread.join()


def test_admission(why, fedquad):
    assert "not admitted. Send north.pub" in why()
    fedquad("server admit server north/north.pub")
    assert why() is None
    fedquad("server remove server north")
    assert "not admitted" in why()


def test_the_name_the_port_and_the_certificate(why, fedquad, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "nothing listens on port" in why(port=deaf.getsockname()[1])
        deaf.listen()
        with monkeypatch.context() as patch:
            patch.setattr("fedquad_flwr.services.diagnosis.TIMEOUT", 0.1)
            assert "cannot be reached" in why(port=deaf.getsockname()[1])

    fedquad("server init other --host 127.0.0.1")
    assert "not that of the invitation" in why(certificate=Path("other/ca.crt").read_text())

    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "the name localhost is not known" in why(host="localhost")


def test_the_clock_is_blamed_where_flower_would_refuse_it(why, fedquad, monkeypatch):
    from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

    def with_site_ahead(seconds):
        monkeypatch.setattr(gate, "time", SimpleNamespace(time=lambda: time.time() - seconds))
        return why()

    fedquad("server admit server north/north.pub")
    assert with_site_ahead(SYSTEM_TIME_TOLERANCE - 1) is None
    assert with_site_ahead(20 - TIMESTAMP_TOLERANCE) is None
    assert "ahead of the server's" in with_site_ahead(SYSTEM_TIME_TOLERANCE + 20)
    assert "behind the server's" in with_site_ahead(-TIMESTAMP_TOLERANCE - 20)
