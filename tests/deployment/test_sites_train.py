"""Sites that behave: a deployment gives what its simulation gives."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load
from site_images import CLASSES, simulate, write_site, write_sites

from fedquad_flwr import inference
from fedquad_flwr.deployment.storage import SiteStorage
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.server import _settle
from fedquad_flwr.runs.jobs import is_finished
from fedquad_flwr.runs.model_file import load_model

QUICK = "rounds=3 local.epochs=1 local.batch_size=8 eval.untrained=false "


def test_a_run_with_no_overrides_equals_its_simulation(near, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary = near.connect_all(root).start("")
    expected = simulate(root, tmp_path / "simulated", "eval.untrained=false")

    [run] = (tmp_path / "outputs").iterdir()
    model = (tmp_path / "simulated/model.safetensors").read_bytes()
    for folder in (run, *(tmp_path / site / run.name for site in near.nodes)):
        assert (folder / "model.safetensors").read_bytes() == model
    assert summary["classes"] == CLASSES
    assert summary["accuracy"] == {"head": expected["accuracy"]["head"], "knn": None, "probe": None}
    assert summary["sites"] == {
        name: row | {"has_model": True} for name, row in expected["sites"].items()
    }
    assert (summary["mode"], summary["min_class_count"]) == ("deployment", 5)
    assert "not available" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    "overrides",
    [
        "method=moon server=momentum participation=0.67",
        "method=fedquad_plus privacy.min_class_count=9 eval.local_only=true",
        "method=scaffold local.optimizer=sgd",
        "method=fedproc privacy.min_class_count=9",
        "local.keep_optimizer=true local.augment=flip_crop eval.validation=0.2 seed=3",
    ],
)
@pytest.mark.usefixtures("no_noise")
def test_methods_equal_their_simulation(near, root, tmp_path, no_page, overrides):
    near.connect_all(root).run(QUICK + overrides)
    simulate(root, tmp_path / "simulated", QUICK + overrides)
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()


def test_a_model_without_a_head_gets_centres(near, root, tmp_path, no_page):
    overrides = QUICK + "method=fedquad_no_ce runtime.precision=fp32 eval.local_only=true"
    summary = near.connect_all(root).run(overrides)
    expected = simulate(root, tmp_path / "simulated", overrides)

    ours, theirs = load(near.model()), load((tmp_path / "simulated/model.safetensors").read_bytes())
    torch.testing.assert_close(ours.pop("centres"), theirs.pop("centres"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert near.model("east") == near.model()
    assert summary["centres_accuracy"] == expected["centres_accuracy"]
    for name, row in summary["sites"].items():
        assert row["local_only"] == expected["sites"][name]["local_only"] | {"all": None}


def test_centres_are_the_stored_models_mean_embeddings_in_any_precision(near, tmp_path, no_page):
    root = tmp_path / "images"
    for name in "ab":
        near.connect(write_site(root / name, {"cat": 10, "dog": 10}))
        write_site(root / name, {"cat": 5}, split="test")
    near.run(QUICK + "rounds=1 method=supcon")
    model = inference.load(near.output)
    model.network.bf16 = False
    for centre, name in zip(model.centres, model.classes, strict=True):
        _, rows = model.embed(sorted(root.glob(f"*/train/{name}")))
        torch.testing.assert_close(centre, torch.tensor(rows).mean(0), atol=2e-5, rtol=1e-4)


def test_two_classes_and_a_site_with_one_of_them(near, tmp_path, no_page):
    sites = {"a": {"cat": 30, "dog": 30}, "b": {"dog": 40}}
    root = write_sites(tmp_path / "images", sites)
    overrides = QUICK + "eval.positive_class=cat runtime.precision=fp32 eval.local_only=true"
    summary = near.connect_all(root).run(overrides)
    expected = simulate(root, tmp_path / "simulated", overrides)
    assert summary["binary"] == pytest.approx(expected["binary"], abs=0.01)
    assert summary["sites"]["a"]["local_only"]["own"] == expected["sites"]["a"]["local_only"]["own"]


@pytest.mark.parametrize("rounds", [3, 9])
def test_sites_store_the_best_model_and_no_other(near, root, tmp_path, no_page, rounds):
    """The steps are too small to improve on round 1. One run ends before its patience does."""
    overrides = f"{QUICK} rounds={rounds} local.lr=1e-9 model.bn_momentum=1e-6 eval.every=1 "
    overrides += "eval.validation=0.2 eval.patience=3"
    summary = near.connect_all(root).run(overrides)
    simulate(root, tmp_path / "simulated", overrides)
    assert (summary["best_round"], summary["rounds"]) == (1, min(rounds, 4))
    assert near.model("west") == (tmp_path / "simulated/model.safetensors").read_bytes()
    assert sum("final" in task.details for _, task, _ in near.traffic) == 3


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [("", (16, 3)), ("data.size=8", (8, 3)), ("data.channels=1", (16, 1)), ("data=digits", (8, 1))],
)
def test_sites_agree_on_a_shape(near, tmp_path, no_page, overrides, shape):
    root = tmp_path / "images"
    write_site(root / "a", {"cat": 10, "dog": 10}, size=16, grey=True)
    write_site(root / "b", {"cat": 10, "dog": 10}, size=12)
    (root / "b/test").mkdir()  # it keeps no images for testing
    summary = near.connect_all(root).run(f"rounds=0 {overrides}")
    simulate(root, tmp_path / "simulated", "rounds=0 data.size={} data.channels={}".format(*shape))
    spec = load_model(near.output / "model.safetensors")[0].spec
    assert (spec.size, spec.channels) == shape
    assert near.model("b") == (tmp_path / "simulated/model.safetensors").read_bytes()
    assert summary["sites"]["b"]["accuracy"] is None


def test_a_stopped_run_resumes_to_the_same_bits(near, root, tmp_path, no_page):
    """East and west have trained round 3, and moved their state on, when the quorum fails."""
    overrides = QUICK + "method=moon server=momentum local.keep_optimizer=true faults.quorum=1"
    north = near.connect_all(root).nodes["north"]
    near.before_round[3] = lambda: setattr(north, "online", False)
    with pytest.raises(FedQuadError, match=r"round 3: 2 of 3 .* \(site 'north': not connected"):
        near.run(overrides)

    near.connect_all(root).resume()
    near.resume("rounds=4")
    simulate(root, tmp_path / "simulated", overrides + " rounds=4")
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
    assert near.model("north") == near.model()
    assert [line["round"] for line in near.lines()] == [1, 2, 3, 4]
    assert len(list((tmp_path / "east/.state").glob("*/*"))) == 2


def test_another_run_of_the_same_name_replaces_no_model(near, root, tmp_path, no_page):
    near.connect_all(root, output=str(tmp_path / "east")).run("rounds=0")
    first = near.model("east")
    shutil.rmtree(near.output)
    near.run("rounds=0 seed=1")
    assert near.model("east") == first != near.model()
    assert (tmp_path / "east/run_2/model.safetensors").read_bytes() == near.model()
    assert not (tmp_path / "east/run_3").exists()


def test_resuming_brings_the_model_to_a_site_that_lacks_it(near, root, tmp_path, no_page, caplog):
    put = SiteStorage.put_model

    def fail_at_east(storage, *model):
        if near.serving.name == "east":
            raise OSError("the disk is full")
        put(storage, *model)

    with mock.patch.object(SiteStorage, "put_model", fail_at_east):
        summary = near.connect_all(root).run(QUICK + "rounds=1")
    assert summary["sites"]["east"]["accuracy"] is not None
    assert "site 'east' lacks the final model" in caplog.text
    assert not is_finished(_settle(f"resume={near.output}", near, simulated=False))

    near.resume()
    assert near.model("east") == near.model()
    assert is_finished(_settle(f"resume={near.output}", near, simulated=False))


@pytest.mark.parametrize("method", ["fedquad_plus", "fedquad_no_ce"])
@pytest.mark.usefixtures("no_noise")
def test_the_stored_file_is_sent_whoever_is_connected(near, root, no_page, method):
    """A read-out or class centres from east alone would be another model."""
    east = near.connect_all(root).nodes["east"]
    near.before_round[2] = lambda: setattr(east, "online", False)
    first = near.run(f"{QUICK} rounds=2 method={method}")
    stored, near.traffic = near.model(), []

    with pytest.raises(FedQuadError, match="reached none of 'east': not connected"):
        near.resume("faults.connect_timeout=0.01")
    east.online, near.nodes["west"].online = True, False
    second = near.resume("faults.connect_timeout=0.01")
    assert near.model("east") == near.model() == stored
    assert second["sites"] == first["sites"] | {
        "east": first["sites"]["east"] | {"has_model": True}
    }
    assert {task.kind for _, task, _ in near.traffic} == {"hello", "store"}


def test_resuming_by_the_wrong_command_names_the_right_one(near, root, no_page, drive):
    near.connect_all(root).run("rounds=1 local.epochs=1 eval.untrained=false")
    with pytest.raises(FedQuadError, match="`fedquad server train DIR resume=RUN`"):
        drive(f"resume={near.output}", "rounds=2")
