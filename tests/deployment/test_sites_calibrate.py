"""Calibration at real sites."""

import numpy as np
import pytest
import torch
from site_images import simulate, write_site, write_sites

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=1 local.epochs=1 runtime.threads=1 eval.untrained=false eval.scores=[head] "
SITES = {"a": {"cat": 75, "dog": 50, "owl": 4}, "b": {"dog": 75, "owl": 50}, "c": {"cat": 25}}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """They train on 103, 100 and 20 images, of which 3 are of a small class."""
    return write_sites(tmp_path_factory.mktemp("large-sites"), SITES)


def calibration_replies(near):
    return {node.name: r.tensors for node, task, r in near.computed if task.kind == "calibrate"}


@pytest.mark.parametrize(
    ("overrides", "source", "images", "trained"),
    [
        ("", "held-out images", {"a": 10, "b": 10}, 203),  # a tenth at c is under the threshold
        ("eval.validation=0.2", "validation images", {"a": 20, "b": 20}, 178),
        ("participation=0.67 seed=1", "held-out images", {"a": 10, "b": 10}, 203),
    ],
)
def test_sites_calibrate_as_their_rehearsal_does(
    near, large, tmp_path, overrides, source, images, trained
):
    summary = near.connect_all(large).run(QUICK + overrides)
    expected = simulate(large, tmp_path / "simulated", QUICK + overrides)
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
    assert near.model("c") == near.model()
    assert (summary["calibration"]["source"], summary["train_images"]) == (source, trained)
    assert summary["calibration"] == expected["calibration"]
    assert summary["calibration_error"] == pytest.approx(expected["calibration_error"], abs=2)

    counted = {name: int(each["images"]) for name, each in calibration_replies(near).items()}
    assert counted == images | {"c": 0}
    assert {
        name: each["top_logits"].sum() for name, each in calibration_replies(near).items()
    } == counted


def test_a_model_from_sites_can_say_unknown_and_enrol_without_their_images(near, large, tmp_path):
    near.connect_all(large).run(QUICK)
    (tmp_path / "alone.safetensors").write_bytes(near.model("c"))
    model, rng = load(tmp_path / "alone.safetensors"), np.random.default_rng(0)
    spec = model.network.spec
    white = rng.integers(240, 256, (6, spec.size, spec.size, spec.channels), dtype=np.uint8)
    assert {type(each.unknown) for each in model.answers(white)} == {bool}
    enrolled = model.enrol({"snow": white[:3]})
    assert [each.label for each in enrolled.predict(white[3:])] == ["snow"] * 3
    assert "snow" not in {each.label for each in enrolled.predict(large)}


def test_a_sites_validation_split_spares_everyone_the_tenth(near, root, tmp_path):
    folder = write_site(tmp_path / "images/given", {"cat": 200, "dog": 4})
    write_site(folder, {"cat": 20, "dog": 9}, split="val")
    write_site(folder, {"cat": 5, "dog": 9}, split="test")
    near.connect(folder), near.connect(root / "east")
    summary = near.run(QUICK)
    assert summary["train_images"] == 204 + 20
    assert (summary["calibration"]["source"], summary["calibration"]["images"]) == (
        "validation images",
        20,
    )
    [scored] = (r for n, task, r in near.computed if n.name == "given" and "final" in task.details)
    assert scored.tensors["images"] == 5  # dogs are a small class there


def test_a_resumed_run_holds_out_the_same_images(near, large, tmp_path):
    near.connect_all(large).run(QUICK)
    near.connect_all(large).resume("rounds=2")
    simulate(large, tmp_path / "simulated", QUICK + "rounds=2")
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()


def test_false_sums_under_the_masks_stop_the_run_until_they_are_mended(near, large):
    def inflate(task, reply):
        if task.kind == "calibrate":
            reply.tensors["images"] = torch.tensor(10_000)

    near.connect_all(large).nodes["a"].tamper = inflate
    with pytest.raises(FedQuadError, match="calibration: a site has sent wrong values"):
        near.run(QUICK)
    near.nodes["a"].tamper = None
    assert near.resume()["calibration"]["images"] == 20
