import functools
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Tests run side by side, so an idle thread must not spin on a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """The tests have a cache of their own, and find this environment's commands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDQUAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("FLWR_TELEMETRY_ENABLED", "0")
        patch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
        yield


@pytest.fixture(autouse=True)
def said(caplog, monkeypatch):
    """What the package logs. Afterwards, this undoes a command's redirection of the log."""
    monkeypatch.setattr(logging.getLogger("fedquad_flwr"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("fedquad_flwr"), "propagate", False)
    caplog.set_level(logging.INFO, "fedquad_flwr")
    return caplog


@pytest.fixture(autouse=True)
def same_start():
    """No test's result depends on the seed or the thread count that another left behind."""
    import torch

    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


class Run:
    """A run's folder, read as a user would."""

    def __init__(self, path):
        self.path = Path(path)

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def lines(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def model(self):
        return (self.path / "model.safetensors").read_bytes()


@pytest.fixture(scope="session")
def read_run():
    return Run


@pytest.fixture(scope="session")
def quick():
    """Overrides for a run of a fraction of a second."""
    return [
        *("clients=40", "participation=0.1", "rounds=2", "local.epochs=2"),
        *("eval.untrained=false", "runtime.threads=1", "runtime.device=cpu"),
    ]


@pytest.fixture
def drive(tmp_path, quick, monkeypatch):
    """A whole run on digits, in this process."""
    from fedquad_flwr.config.compose import compose
    from fedquad_flwr.config.schema import Job
    from fedquad_flwr.queries.messages import DirectLink
    from fedquad_flwr.runs import driver
    from fedquad_flwr.runs.jobs import place_run
    from fedquad_flwr.simulation.worker import SimulatedWorker

    monkeypatch.setattr("fedquad_flwr.report.run_page.write_run_page", lambda path: None)

    def run(*overrides):
        resumed = any(each.startswith("resume=") for each in overrides)
        overrides = [*([] if resumed else quick), *overrides]
        cfg, worker = place_run(Job(compose(overrides), overrides), tmp_path), SimulatedWorker(2)
        driver.drive(cfg, DirectLink(worker.handle, cfg.runtime.nodes))
        return Run(cfg.output)

    return run


@pytest.fixture
def federation(quick):
    """Rounds on digits, with no files."""
    from fedquad_flwr.config.compose import compose
    from fedquad_flwr.data.load import load_dataset
    from fedquad_flwr.federation.in_process import Federation

    def build(*overrides, rounds=0):
        cfg = compose([*quick, *overrides])
        built = Federation(cfg, load_dataset(cfg.data))
        built.lines = [built.play() for _ in range(rounds)]
        return built

    return build


@pytest.fixture(scope="session")
def command():
    """Run a command as a user would. Returns its exit code and all that it printed."""

    def run(*words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(list(map(str, words)), text=True, timeout=400, **pipes, **options)
        return done.returncode, done.stdout

    return run


@pytest.fixture(scope="session")
def vit_weights(tmp_path_factory):
    """For a seed, a file of random weights that stands for timm/test_vit's pretrained ones."""

    @functools.cache
    def write(seed):
        import timm
        import torch
        from safetensors.torch import save_file

        path = tmp_path_factory.mktemp("weights") / "vit.safetensors"
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            save_file(timm.create_model("test_vit").state_dict(), path)
        return path

    return write


@pytest.fixture
def no_hub(monkeypatch, tmp_path):
    """A machine with no internet, which has never downloaded a model."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
