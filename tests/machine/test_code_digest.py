"""A worker whose code differs anywhere in the package is refused."""

import shutil

import pytest

from fedquad_flwr import fingerprint
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.simulation.worker import SimulatedWorker


@pytest.fixture
def package(tmp_path, monkeypatch):
    copy = tmp_path / "package"
    shutil.copytree(fingerprint.PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(fingerprint, "PACKAGE", copy)
    yield copy
    fingerprint.fingerprint.cache_clear()


def test_the_digest_that_a_worker_reports_follows_every_part_of_the_package(package):
    cfg = compose(["runtime.device=cpu"])
    hello = Task("hello", cfg, details={"folder": str(load_dataset(cfg.data).folder)})

    def reported():
        fingerprint.fingerprint.cache_clear()
        return SimulatedWorker(1).handle(hello).details["code"]

    seen = [reported()]
    (package / "data/._augment.py").write_bytes(b"\xff what macOS leaves on a shared disk")
    assert reported() == seen[0]
    for module in (*package.glob("*.py"), *package.glob("*/__init__.py")):
        module.write_text(module.read_text("utf-8") + "CHANGED = True\n", "utf-8")
        assert reported() not in seen, module
        seen.append(reported())
    (package / "seeds.py").rename(package / "seeds_moved.py")
    assert reported() not in seen
