import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.round import ServerState
from fedquad_flwr.inference import load
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.runs.checkpoint import Checkpoint, ClientFiles
from fedquad_flwr.runs.model_file import save_model

DOCS = Path(__file__).parents[2] / "docs"
RUN, HEADLESS, TEST = "outputs/run", "headless.safetensors", "scans/test"


def summary():
    return json.loads(Path(RUN, "summary.json").read_text())


def cached_pixels():
    return load_dataset(DataConfig("custom", "scans", 12)).test.pixels


def test_predicting_the_test_folder_gives_the_run_s_accuracy(fedquad, table):
    rows = table(fedquad("predict", RUN, TEST).out)
    assert list(rows[0]) == ["path", "label", "confidence"] and len(rows) == 60
    assert {row["label"] for row in rows} == {"<b>bold", "'=1+1", '猫, "x"'}
    right = sum(row["label"].lstrip("'") == Path(row["path"]).parent.name for row in rows)
    assert 100 * right / 60 == summary()["accuracy"]["head"] and 30 < right < 60
    assert table(fedquad("predict", f"{RUN}/model.safetensors", TEST).out) == rows


def test_without_a_head_the_nearest_centre_decides():
    model = load(HEADLESS, "cpu")
    centres = model.centres.numpy()
    nearest = [1 + np.linalg.norm(z - centres[1:], axis=1).argmin() for z in model.embed(TEST)[1]]
    assert [each.label for each in model.predict(TEST)] == [model.classes[i] for i in nearest]
    assert set(nearest) == {1, 2}


def test_every_kind_of_input_gives_the_training_s_pixels(tmp_path):
    model = load(RUN, "cpu")
    paths, found = model.embed(TEST)
    with torch.no_grad():
        expected = model.network(torch.tensor(cached_pixels())).numpy()
    np.savez(tmp_path / "a.npz", images=cached_pixels())
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([("path", "label"), *((Path(p).resolve(), 0) for p in paths)])
    kinds = (paths, map(Image.open, paths), cached_pixels(), tmp_path / "a.npz", tmp_path / "a.csv")
    for each in (found, *(model.embed(kind)[1] for kind in kinds)):
        np.testing.assert_allclose(each, expected, atol=1e-5)
    with pytest.raises(FedQuadError, match="put one image in a list"):
        model.predict(cached_pixels()[0])


def test_predictions_come_before_the_input_ends():
    images = iter([np.zeros((12, 12, 3), np.uint8)] * 100_000)
    assert next(load(RUN).predictions(images)).path == "image 0"
    assert len(list(images)) > 85_000


def test_unreadable_images_are_named_after_the_others_are_labelled(
    fedquad, table, tmp_path, monkeypatch
):
    for name in ("=a.png", "b\r\n.png"):
        Image.new("L", (5, 5)).save(tmp_path / name)
    (tmp_path / "bad.png").touch()
    run = Path(RUN).resolve()
    monkeypatch.chdir(tmp_path)
    for command in ("predict", "embed"):
        out, err = fedquad(command, run, "bad.png", "=a.png", "b\r\n.png", status=1)
        assert [row["path"] for row in table(out)] == ["'=a.png", "b\r\n.png"]
        assert "1 of 3 images" in err and "bad.png" in err


def test_bad_arguments_get_one_line(fedquad, tmp_path):
    (tmp_path / "x.safetensors").write_text("not a model")
    causes = {
        ("predict", RUN, TEST, "absent"): "absent does not exist",
        ("predict", RUN, tmp_path): "holds no images",
        ("predict", "outputs", TEST): "holds no model.safetensors",
        ("embed", tmp_path / "x.safetensors", TEST): "not a whole FedQuad model",
        ("evaluate", HEADLESS): "add a PATH",
    }
    for argv, cause in causes.items():
        err = fedquad(*argv, status=1).err
        assert cause in err and err.count("\n") == 1


def test_embed_writes_the_same_to_csv_and_npz(fedquad, table, tmp_path):
    rows = table(fedquad("embed", RUN, TEST).out)
    fedquad("embed", RUN, TEST, "-o", tmp_path / "z.npz")
    stored = np.load(tmp_path / "z.npz")
    assert [row.pop("path") for row in rows] == stored["paths"].tolist()
    numbers = [list(map(float, row.values())) for row in rows]
    np.testing.assert_allclose(numbers, stored["embeddings"], atol=1e-7)


def test_evaluate_repeats_the_summary_and_changes_nothing(fedquad):
    before = {path: path.read_bytes() for path in Path(RUN).iterdir()}
    assert json.loads(fedquad("evaluate", RUN).out)["accuracy"] == summary()["accuracy"]
    again = json.loads(fedquad("evaluate", RUN, "scans").out)["accuracy"]
    assert again == summary()["accuracy"] | {"knn": None, "probe": None}
    assert before == {path: path.read_bytes() for path in Path(RUN).iterdir()}


def test_evaluate_refuses_its_own_test_set_once_that_has_changed(fedquad, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    Checkpoint(ServerState({}), ClientFiles(run / "clients", {}), {"data": "other"}).save(run)
    assert "have changed" in fedquad("evaluate", run, status=1).err


def test_a_new_test_set_is_matched_by_name(fedquad, tmp_path):
    shutil.copytree(f"{TEST}/=1+1", tmp_path / "=1+1")
    found = json.loads(fedquad("evaluate", RUN, tmp_path).out)["per_class_accuracy"]["head"]
    assert found == [None, summary()["per_class_accuracy"]["head"][1], None]
    shutil.copytree(f"{TEST}/=1+1", tmp_path / "dog")
    assert "unknown classes 'dog'" in fedquad("evaluate", RUN, tmp_path, status=1).err


def test_two_classes_get_auroc_and_sites_their_own_accuracy(fedquad, tmp_path):
    spec = ModelSpec("cnn", 8, True, False, ("ill", "well"), 8, 3, (90.0,) * 3, (40.0,) * 3)
    save_model(file := tmp_path / "m.safetensors", initial_network(spec, 0), None, "fp32")
    for folder, source in (("a/ill", "=1+1"), ("a/well", "<b>bold"), ("b/ill", '猫, "x"')):
        shutil.copytree(f"{TEST}/{source}", tmp_path / "new" / folder)
    found = json.loads(fedquad("evaluate", file, tmp_path / "new", "--positive", "ill").out)
    predictions = load(file).predict(tmp_path / "new")
    ill = [Path(each.path).parent.name == "ill" for each in predictions]
    shares = [share if label == "ill" else 1 - share for _, label, share in predictions]
    assert found["binary"]["auroc"] == pytest.approx(roc_auc_score(ill, shares), abs=0.002)
    at_b = 5 * sum(each.label == "ill" for each in predictions[40:])
    assert found["sites"]["b"] == {"test_images": 20, "accuracy": at_b}


@pytest.mark.parametrize("model", [RUN, HEADLESS])
def test_onnx_runtime_gives_the_same_labels(fedquad, tmp_path, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    fedquad("export", model, "-o", file := tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(file)
    labels, shares, _ = session.run(None, {"pixels": cached_pixels()})
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    _, names, confidences = zip(*load(model, "cpu").predict(TEST), strict=True)
    assert tuple(classes[i] for i in labels) == names
    np.testing.assert_allclose(shares.max(1), confidences, atol=1e-5)
    assert b"fedquad_flwr" not in file.read_bytes()


def test_the_examples_in_the_docs_run(fedquad, table, project, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    shutil.copy(f"{TEST}/=1+1/0.png", "scan.png")
    text = (DOCS / "predict.md").read_text() + (DOCS / "data.md").read_text()
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "bash":
            for line in code.splitlines():
                fedquad(*shlex.split(line)[1:])
        else:
            Path("list.csv").write_text(code)
            for row in table(code):
                shutil.copy("scan.png", row["path"])
            assert "Porto" in fedquad("check", "list.csv").out
    assert len(names["predictions"]) == len(names["embeddings"]) == 60
    assert names["label"] == names["model"].predict("scan.png")[0].label


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_used_and_agrees_with_the_cpu():
    model = load(RUN)
    assert model.network.mean.is_cuda
    np.testing.assert_allclose(model.embed(TEST)[1], load(RUN, "cpu").embed(TEST)[1], atol=1e-2)
