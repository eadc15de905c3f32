"""`fedquad server` and three of `fedquad site`, by the commands of docs/deployment.md."""

import csv

import pytest
from real_sites import Services, missing_programs
from site_images import SITES, simulate

pytestmark = pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}")


@pytest.fixture(scope="module")
def services(tmp_path_factory, root):
    with Services(tmp_path_factory.mktemp("services")) as services:
        services.open(root, SITES)
        yield services


def test_the_docs_commands_train_what_a_simulation_does(services, root, tmp_path, read_run):
    said = services.server.do("server-train")
    assert "round 2/2" in said and "FedQuad finished" in said
    run = read_run(services.server.folder / "runs/first")
    assert list(run.summary["sites"]) == list(SITES)
    simulate(
        root, tmp_path / "simulated", "rounds=2 privacy.min_class_count=5 eval.untrained=false"
    )
    assert services.models("runs/first") == {read_run(tmp_path / "simulated").model}

    rows = list(csv.DictReader(services.sites["east"].do("site-predict").splitlines()))
    assert len(rows) == sum(SITES["east"].values())
    assert {row["label"] for row in rows} <= set(run.summary["classes"])
