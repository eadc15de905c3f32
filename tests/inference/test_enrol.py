"""Classes that are added to a finished model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fedquad_flwr.data.decode import decode
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.runs.model_file import save_model

RUN, HEADLESS, TEST = "outputs/run", "headless.safetensors", "scans/test"
COLOURS = {"unknown": (200, 200, 0), "violet": (200, 0, 200), "cyan": (0, 200, 200)}


def painted(name, count, seed=0):
    noise = np.random.default_rng(seed).integers(50, size=(count, 12, 12, 3))
    return (noise + COLOURS[name]).astype(np.uint8)


def write(root, names, count=5, seed=0):
    for name in names:
        (root / name).mkdir(parents=True)
        for i, pixels in enumerate(painted(name, count, seed)):
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


def labels(model, images):
    return [each.label for each in model.predict(images)]


@pytest.mark.parametrize("run", [RUN, HEADLESS])
def test_new_classes_are_predicted_and_the_old_ones_stay(fedquad, tmp_path, run):
    before = {path: path.read_bytes() for path in (*Path(RUN).iterdir(), Path(HEADLESS))}
    fedquad("enrol", run, write(tmp_path / "a", ["violet", "unknown"]), "-o", tmp_path / "once")
    fedquad("enrol", tmp_path / "once", write(tmp_path / "b", ["cyan"]), "-o", tmp_path / "twice")
    assert before == {path: path.read_bytes() for path in before}

    old, new = load(run, "cpu"), load(tmp_path / "twice", "cpu")
    assert new.classes == (*old.classes, "unknown", "violet", "cyan")
    assert new.embedding_id == old.embedding_id
    assert repr(new).endswith("'cyan'>") and "\n" not in repr(new)
    pairs = list(zip(labels(old, TEST), labels(new, TEST), strict=True))
    assert all(now == then or now in COLOURS for then, now in pairs)
    assert sum(now == then for then, now in pairs) >= 57
    fresh = write(tmp_path / "fresh", COLOURS, 10, seed=1)
    scores = json.loads(fedquad("evaluate", tmp_path / "twice", fresh).out)
    assert (scores["accuracy"]["head"] or scores["centres_accuracy"]) == 100


def test_it_is_scored_on_the_test_set_of_the_run_that_trained_it(fedquad, tmp_path):
    load(RUN).enrol({"cyan": painted("cyan", 1)}).save(tmp_path / "once")
    load(tmp_path / "once").enrol({"violet": painted("violet", 1)}).save(tmp_path / "twice")
    own, named = (json.loads(fedquad("evaluate", tmp_path / "twice", *x).out) for x in ([], [TEST]))
    assert own["test_images"] == 60 and own["accuracy"]["head"] == named["accuracy"]["head"]


def test_onnx_runtime_agrees(fedquad, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    (model := load(HEADLESS, "cpu").enrol({"cyan": painted("cyan", 3)})).save(tmp_path)
    fedquad("export", tmp_path)
    scans = [decode(f"{TEST}/=1+1/{i}.png", 12, 3) for i in (0, 2, 4, 6)]
    pixels = np.concatenate([painted("cyan", 4, seed=1), scans])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found, shares, _ = session.run(None, {"pixels": pixels})
    _, names, confidences = zip(*model.predict(pixels), strict=True)
    assert tuple(model.classes[i] for i in found) == names and names.count("cyan") == 4
    np.testing.assert_allclose(shares.max(1), confidences, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_enrolling_in_steps_is_enrolling_at_once(seed):
    model, cut = load(RUN, "cpu"), np.random.default_rng(seed).integers(1, 9)
    cyan, violet = painted("cyan", 9, seed), painted("violet", 2, seed)
    steps = model.enrol({"cyan": cyan[:cut]}).enrol({"cyan": cyan[cut:], "violet": violet})
    at_once = model.enrol({"cyan": cyan, "violet": violet})
    assert steps.network.spec == at_once.network.spec and steps.network.spec.enrolled == (9, 2)
    np.testing.assert_allclose(steps.centres[3], model.embed(cyan)[1].mean(0), atol=1e-5)
    np.testing.assert_allclose(steps.centres, at_once.centres, atol=1e-5)


def test_a_trained_class_stays_as_it_is_unless_it_lacks_a_centre(caplog):
    model, cyan = load(RUN, "cpu"), painted("cyan", 2)
    with pytest.raises(FedQuadError, match=r"trained on '=1\+1', so there is no class to add"):
        model.enrol({"=1+1": cyan})
    assert torch.equal(model.enrol({"=1+1": cyan, "cyan": cyan}).centres[:3], model.centres)
    filled = load(HEADLESS, "cpu").enrol({"<b>bold": "scans/train/<b>bold"})
    assert filled.classes == model.classes and labels(filled, TEST) == labels(model, TEST)


def test_a_head_that_lacks_one_centre_names_it(caplog):
    model = load(RUN, "cpu")
    model.centres[1] = torch.nan
    assert labels(model.enrol({"cyan": painted("cyan", 2)}), painted("cyan", 1, 1)) == ["cyan"]
    assert "no centre of '=1+1'" in caplog.text


@pytest.mark.parametrize("centres", [None, torch.full((3, 16), torch.nan)])
def test_a_head_without_centres_gets_them_from_its_run_or_from_the_user(tmp_path, centres):
    model, run = load(RUN, "cpu"), shutil.copytree(RUN, tmp_path / "run")
    save_model(run / "model.safetensors", model.network, centres, "fp32")
    new, bare = {"cyan": painted("cyan", 2)}, load(run / "model.safetensors", "cpu")
    with pytest.raises(FedQuadError, match="give a few images of each of its own"):
        bare.enrol(new)
    known = {name: f"scans/train/{name}" for name in model.classes}
    for found in (load(run, "cpu").enrol(new), bare.enrol(new | known)):
        np.testing.assert_allclose(found.centres, model.enrol(new).centres, atol=1e-4)


def test_a_test_split_is_not_enrolled(tmp_path):
    write(tmp_path / "train", ["cyan"], 3), write(tmp_path / "test", ["cyan"], 4)
    assert load(RUN).enrol(tmp_path).network.spec.enrolled == (3,)


def test_nothing_is_written_over_or_left_half_done(fedquad, tmp_path):
    images = write(tmp_path / "new", ["cyan"])
    assert "not an empty folder" in fedquad("enrol", RUN, images, "-o", RUN, status=1).err
    (images / "cyan/0.png").write_text("damaged")
    assert "0.png" in fedquad("enrol", RUN, images, "-o", tmp_path / "out", status=1).err
    assert not (tmp_path / "out").exists()
