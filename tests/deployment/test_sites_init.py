"""`model.init` at real sites, which are never told where the earlier model lies."""

import shutil

import numpy as np
import pytest
from site_images import SITES, simulate, write_site

QUICK = "rounds=1 local.epochs=1 local.batch_size=8 eval.untrained=false "


@pytest.fixture
def earlier(root, tmp_path, no_page):
    simulate(root, tmp_path / "last-month", QUICK + "seed=1")
    return tmp_path / "last-month"


@pytest.mark.parametrize(
    "overrides", ["model.frozen=true model.readout=plain", "method=fedbn", "method=fedbn rounds=0"]
)
@pytest.mark.usefixtures("no_noise")
def test_sites_hold_the_earlier_layers_that_no_round_sends(
    near, root, earlier, tmp_path, overrides
):
    overrides = f"{QUICK} model.init={earlier} {overrides}"
    summary = near.connect_all(root).run(overrides)
    expected = simulate(root, tmp_path / "simulated", overrides)
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
    assert near.model("east") == near.model()
    assert summary["accuracy"]["head"] == expected["accuracy"]["head"]
    assert not any("last-month" in repr(task) for _, task, _ in near.traffic)


def test_a_site_that_joins_a_resumed_run_has_them_too(near, root, earlier):
    near.connect(root / "east")
    near.connect(root / "west")
    near.run(f"{QUICK} model.init={earlier} model.frozen=true")
    shutil.rmtree(earlier)
    near.connect(root / "north")
    near.resume("rounds=2")
    assert near.lines()[1]["clients"] == [0, 1, 2] and near.model("north") == near.model()


def test_a_site_with_new_images_tests_on_none_that_it_trained_on(near, root, tmp_path):
    images = shutil.copytree(root, tmp_path / "images")
    overrides = QUICK + "eval.calibration_share=0.25"
    near.connect_all(images).run(overrides)
    simulate(images, tmp_path / "simulated", overrides)
    for site in SITES:
        more = write_site(tmp_path / "more" / f"{site}-2", dict.fromkeys(SITES[site], 5))
        for path in more.glob("train/*/*.png"):
            path.rename(images / site / "train" / path.parent.name / f"new-{path.name}")

    earlier, near.output = near.output, tmp_path / "next"
    near.run(f"{overrides} model.init={earlier}")
    simulate(images, tmp_path / "expected", f"{overrides} model.init={tmp_path / 'simulated'}")
    assert near.model() == (tmp_path / "expected/model.safetensors").read_bytes()
    before, after = (np.load(tmp_path / name / "history.npy") for name in ("simulated", "expected"))
    assert set(before.tolist()) < set(after.tolist())
