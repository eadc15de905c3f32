import os

import pytest

from fedquad_flwr.cli import main


@pytest.fixture
def fedquad(tmp_path, monkeypatch, capsys):
    """Type a command in an empty folder, with a Flower home of its own. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | {"FLWR_HOME": str(tmp_path / "flwr")})
    monkeypatch.setattr("fedquad_flwr.services.programs.signal.signal", lambda *_: None)
    (tmp_path / "images").mkdir()

    def run(line, *more, code=0):
        found = main([*line.split(), *more])
        printed = "".join(capsys.readouterr())
        assert found == code, printed
        return printed

    return run


@pytest.fixture
def server(fedquad, tmp_path):
    fedquad("server init server --host 127.0.0.1")
    return tmp_path / "server"


@pytest.fixture
def new_site(fedquad, server):
    def make(folder, name=None, code=0):
        line = f"site init {folder} --invitation server/invitation --data images"
        return fedquad(line, f"--name={folder if name is None else name}", code=code)

    return make
