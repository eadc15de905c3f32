"""`data.test_sites`: only tested on, in a simulation and at real sites."""

import numpy as np
import pytest
from site_images import SITES, simulate, write_site, write_sites

from fedquad_flwr.deployment.population import RemoteClients
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.report.site_table import left_out_sites_table
from fedquad_flwr.report.study import Study

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=1 local.epochs=1 eval.untrained=false eval.scores=[head] runtime.precision=fp32 "


@pytest.mark.parametrize("method", ["fedquad", "fedquad_no_ce method.m1=100"])
def test_the_model_is_that_of_the_other_sites_alone(near, tmp_path, method):
    """The test site's images are larger than the others, and lie in all three splits."""
    root, overrides = (
        write_sites(tmp_path / "images"),
        f"{QUICK} method={method} eval.validation=0.3",
    )
    without = simulate(root, tmp_path / "without", overrides)
    for split in ("train", "val", "test"):
        write_site(root / "far", {"cat": 3, "owl": 4}, size=20, split=split)
    overrides += " data.test_sites=[far]"
    simulated = simulate(root, tmp_path / "simulated", overrides)
    model = tmp_path / "simulated/model.safetensors"
    assert model.read_bytes() == (tmp_path / "without/model.safetensors").read_bytes()
    assert without["calibration"]["temperature"] is not None

    right = [f"/{each.label}/" in each.path for each in load(model).predict(root / "far")]
    for folder in root.iterdir():
        near.connect(folder, registered=method == "fedquad", site_name=folder.name)
    summary = near.run(overrides)
    assert near.model("far") == near.model()
    assert summary["calibration"] == without["calibration"]
    for far in (simulated["sites"]["far"], summary["sites"]["far"]):
        assert (far["train_images"], far["test_images"]) == (0, 21)
        assert far["accuracy"] == pytest.approx(100 * np.mean(right))
    if method == "fedquad":
        assert near.model() == model.read_bytes()
    asked = {task.kind for node, task, _ in near.traffic if node is near.nodes["far"]}
    assert not asked & {"moments", "cover", "train", "centres", "calibrate"}


def test_it_refuses_to_add_zeros_to_a_sum(near, root, monkeypatch, caplog):
    """They would count towards the majority, and so leave fewer sites' values in the sum."""
    monkeypatch.setattr(RemoteClients, "labelled_images", lambda self, _: self.images([0, 1, 2]))
    near.connect_all(root).run("rounds=0 eval.calibrate=false data.test_sites=[east]")
    assert "counting the classes: site 'east' is left out: it is in data.test_sites" in caplog.text


def test_too_few_sites_would_train(near, root):
    with pytest.raises(FedQuadError, match=r"leaves 1 of the 3 sites to train, and .* takes 2"):
        near.connect_all(root).run("data.test_sites=[east,west]")


@pytest.mark.parametrize(
    ("names", "error"),
    [("[east,wset]", "names 'wset', but the sites are 'east'"), ("[east,north,west]", "none to")],
)
def test_wrong_names_are_refused(near, root, tmp_path, names, error):
    with pytest.raises(FedQuadError, match=error):
        simulate(root, tmp_path / "simulated", f"data.test_sites={names}")
    with pytest.raises(FedQuadError, match=error):
        near.connect_all(root).run(f"data.test_sites={names}")
    with pytest.raises(FedQuadError, match="split by site"):
        simulate(root / "east", tmp_path / "other", f"data.test_sites={names}")


def test_the_report_has_a_column_for_each_site_that_was_left_out(root, tmp_path):
    scores = []
    for name in SITES:
        summary = simulate(root, tmp_path / name, f"{QUICK} data.test_sites=[{name}]")
        assert summary["sites"][name]["test_images"] == sum(SITES[name].values())
        scores.append(summary["sites"][name]["accuracy"])
    [table] = left_out_sites_table(Study(tmp_path / name for name in SITES))
    [[method, *cells, mean]] = table.rows
    assert (table.header, method) == (["method", *SITES, "mean"], "fedquad")
    assert [cell.split()[0] for cell in cells] == [f"{each:.2f}" for each in scores]
    assert mean == f"{np.mean(scores):.2f}"
