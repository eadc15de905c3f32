import copy

import pytest

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.runs.jobs import place_run
from fedquad_flwr.simulation.worker import SimulatedWorker


@pytest.fixture
def train(tmp_path, monkeypatch, read_run):
    """A whole run on digits, in this process. `train.tasks` has what its clients were asked."""
    monkeypatch.setattr("fedquad_flwr.report.run_page.write_run_page", lambda path: None)
    worker = SimulatedWorker(1)

    def handle(task):
        run.before_task(task)
        run.tasks.append(copy.deepcopy(task))
        return worker.handle(task)

    def run(line):
        overrides = line.split() + ([] if "resume=" in line else ["runtime.device=cpu"])
        cfg = place_run(Job(compose(overrides), overrides), tmp_path)
        drive(cfg, DirectLink(handle))
        return read_run(cfg.output)

    run.tasks, run.before_task = [], lambda task: None
    return run
