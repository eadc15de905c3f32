"""`flwr run .` on a real SuperLink daemon, from two checkouts."""

import json
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
SAYS_SO = """
def train(*given, quietly=train):
    __import__("logging").getLogger(__name__).info("a worker trains")
    return quietly(*given)
"""


def checkout(path):
    for folder in ("fedquad_flwr", "conf"):
        shutil.copytree(ROOT / folder, path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "client_app.py", "server_app.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, path)
    return path


def test_flwr_run(tmp_path, monkeypatch, command, read_run, drive, free_port, offspring, quick):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", free_port())
    monkeypatch.setenv("FLWR_LOCAL_CONTROL_API_PORT", free_port())
    monkeypatch.setenv("UV_OFFLINE", "1")
    (scratch := tmp_path / ("too long for a socket " * 5).strip()).mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    first, second = checkout(tmp_path / "first"), checkout(tmp_path / "second")

    def flwr_run(folder, overrides="", *flags):
        flags += ("--run-config", f'overrides="{overrides}"') * bool(overrides)
        return command("flwr", "run", ".", "--stream", *flags, cwd=folder)[1].strip()

    log = flwr_run(first)
    [bare] = map(read_run, (first / "outputs").iterdir())
    assert bare.summary["accuracy"]["head"] > 90 and (bare.path / "report.html").exists()
    assert log.endswith(f"Results are in {bare.path}") and "round 20/20" in log
    assert "No additional application dependencies" in log

    # The daemon still stands in the first checkout, whose clients would now fail.
    (first / "fedquad_flwr/client/loop.py").write_text("raise SystemExit('stale code')")
    with (second / "fedquad_flwr/client/loop.py").open("a") as loop:
        loop.write(SAYS_SO)
    settings = [*quick, "method=moon", "participation=0.3", "rounds=3"]
    nodes = ("--federation-config", "num-supernodes=40")
    log = flwr_run(second, " ".join([*settings, "output=here"]), *nodes)
    assert log.endswith(f"Results are in {second / 'here'}") and not (first / "here").exists()
    assert "a worker trains" in log
    assert read_run(second / "here").model == drive(*settings, "runtime.nodes=2").model

    log = flwr_run(second, "data=custom data.path=nowhere output=failed")
    assert "FedQuad failed" in log.splitlines()[-1] and str(second / "nowhere") in log
    assert read_run(second / "failed").summary["status"] == "failed" and "Traceback" not in log

    assert flwr_run(second, "round=3").endswith("FedQuad failed: there is no setting 'round'")
    listed = json.loads(command("flwr", "list", "--format", "json")[1])["runs"]
    assert sorted(run["status"] for run in listed)[:2] == ["finished:completed"] * 2
    assert "finished:failed" in [run["status"] for run in listed]
