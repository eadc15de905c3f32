import logging

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setenv("FEDQUAD_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def said(caplog, monkeypatch):
    """What the package logs. Afterwards, this undoes a command's redirection of the log."""
    monkeypatch.setattr(logging.getLogger("fedquad_flwr"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("fedquad_flwr"), "propagate", False)
    caplog.set_level(logging.INFO, "fedquad_flwr")
    return caplog
