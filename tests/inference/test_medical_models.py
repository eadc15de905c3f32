"""Using a model that was trained on DICOM files with several labels each."""

import json

import numpy as np
import pytest
from pydicom import Dataset, uid
from sklearn.metrics import roc_auc_score

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.inference import load
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.runs import driver
from fedquad_flwr.runs.jobs import place_run
from fedquad_flwr.simulation.worker import SimulatedWorker

LABELS = ("Edema", "Mass", "Nodule")
RNG = np.random.default_rng(0)
TRUTH = RNG.integers(2, size=(120, 3))
PIXELS = RNG.integers(150, size=(120, 12, 12)) + 22 * TRUTH.repeat(4, 1)[..., None]
TESTED = slice(80, None)


def write_table(path, headings, rows):
    lines = (f"IM{i},{'train' if i < 80 else 'test'},{row}" for i, row in enumerate(rows))
    path.write_text("\n".join([f"path,split,{headings}", *lines]))
    return path


def joined(row):
    return "|".join(np.array(LABELS)[row == 1]) or "No Finding"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The run's range gives PIXELS back, and the files' own window would leave them white."""
    root = tmp_path_factory.mktemp("ward")
    for i, pixels in enumerate(PIXELS):
        header = Dataset()
        header.SOPClassUID, header.SOPInstanceUID = uid.CTImageStorage, "1.2.3"
        header.set_pixel_data((4 * pixels).astype(np.uint16), "MONOCHROME2", 16)
        header.WindowCenter, header.WindowWidth = -100, 10
        header.save_as(root / f"IM{i}", enforce_file_format=True)
    write_table(root / "all.csv", "label", map(joined, TRUTH))
    overrides = f"data=custom data.path={root}/all.csv data.range=[0,1020] output={root}/run"
    overrides += " clients=2 rounds=2 local.epochs=2 local.batch_size=16 eval.untrained=false"
    words = [*overrides.split(), f"data.cache={root}/cache", "runtime.threads=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedquad_flwr.report.run_page.write_run_page", lambda path: None)
        cfg = place_run(Job(compose(words), words), root)
        driver.drive(cfg, DirectLink(SimulatedWorker(1).handle, 1))
    return root


def aurocs(summary):
    return [summary["auroc"]["labels"][name]["auroc"] for name in LABELS]


def test_predict_and_evaluate_give_the_runs_aurocs(root, fedquad, table):
    rows = table(fedquad("predict", root / "run", root / "all.csv").out)
    chances = np.array([[float(row[name]) for name in LABELS] for row in rows])
    expected = roc_auc_score(TRUTH[TESTED], chances[TESTED], average=None)
    assert 0.7 < expected.mean() < 1
    summary = json.loads((root / "run/summary.json").read_text())
    assert aurocs(summary) == pytest.approx(expected)
    for path in ((), (root / "all.csv",)):
        found = json.loads(fedquad("evaluate", root / "run", *path).out)
        assert aurocs(found) == pytest.approx(expected)
        assert found["accuracy"] == summary["accuracy"]
    assert [row["label"] for row in rows] == [joined(row) for row in chances > 0.5]
    sure = np.maximum(chances, 1 - chances).prod(1)
    assert [float(row["confidence"]) for row in rows] == pytest.approx(sure, abs=1e-6)
    assert "--top needs" in fedquad("predict", root / "run", root / "IM0", "-k2", status=1).err


def test_another_hospital_is_scored_on_the_labels_that_it_shares(root, fedquad, said):
    marks = TRUTH.copy()
    marks[80:90, 1] = -1
    path = write_table(root / "other.csv", "Mass,Fracture", (f"{m},{e}" for e, m, _ in marks))
    out, err = fedquad("evaluate", root / "run", path)
    _, chances = load(root / "run").probabilities(path)
    expected = roc_auc_score(TRUTH[90:, 1], chances[90:, 1])
    assert aurocs(json.loads(out)) == [None, pytest.approx(expected), None]
    assert "'Fracture'" in err + said.text
    assert "has several labels" in fedquad("evaluate", "outputs/run", path, status=1).err


def test_files_arrays_and_the_onnx_file_agree(root, fedquad):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, files = load(root / "run"), [root / f"IM{i}" for i in range(9)]
    fedquad("export", root / "run")
    session = onnxruntime.InferenceSession(root / "run/model.onnx")
    labels, chances, embeddings = session.run(None, {"pixels": np.uint8(PIXELS[:9, ..., None])})
    np.testing.assert_allclose(model.embed(files)[1], embeddings, atol=1e-3)
    np.testing.assert_allclose(model.probabilities(files)[1], chances, atol=1e-3)
    assert [each.label for each in model.predict(files)] == list(map(joined, labels))
    top = next(model.answers(files, top=3)).top
    assert dict(top) == pytest.approx(dict(zip(LABELS, chances[0], strict=True)), abs=1e-3)
