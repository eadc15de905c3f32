"""`model.init`: a run that starts from an earlier model."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.inference.evaluate import evaluate
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.jobs import place_sweep
from fedquad_flwr.runs.model_file import read_spec

SMALL = ("clients=2", "participation=1", "local.epochs=1", "rounds=1", "eval.scores=[head]")


def write(root, names, side=8, white=3000):
    """16-bit images with a dark row that tells their class."""
    for name in names:
        (root / name).mkdir(parents=True)
        rng = np.random.default_rng(ord(name))
        for i in range(40):
            pixels = rng.integers(white, size=(side, side), dtype=np.uint16)
            pixels[ord(name) % 8] //= 3
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write(tmp_path_factory.mktemp("images"), "bcd")


@pytest.fixture
def train(drive, images):
    return lambda *more: drive(*SMALL, "data=custom", f"data.path={images}", *more)


def weights(run):
    return load_file(run.path / "model.safetensors")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("model.embedding=16 eval.calibration_share=0.3", "method=supcon"),
        ("method=supcon eval.calibration_share=0.3", "method=fedquad_plus"),
        ("method=fedquad_plus", "method=fedbn"),
        ("model.frozen=true model.readout=plain", "method=fedavg"),
        ("method=fedper", "method=fedper"),
    ],
)
def test_no_rounds_predict_as_the_earlier_model(train, images, before, now):
    earlier = train(*before.split(), "local.epochs=6", "local.batch_size=16")
    again = train(f"model.init={earlier.path}", "rounds=0", "seed=1", now)
    expected, found = (load(run.path).predict(images) for run in (earlier, again))
    assert [each.label for each in found] == [each.label for each in expected]
    assert len({each.label for each in found}) > 1
    assert [each.confidence for each in found] == pytest.approx(
        [each.confidence for each in expected], abs=1e-4
    )


def test_classes_go_by_name_and_images_are_prepared_as_before(train, tmp_path, said):
    earlier = train()
    other = write(tmp_path / "other", "Aacd", side=20, white=60000)
    start = (f"model.init={earlier.path}/model.safetensors", f"data.path={other}")
    run = train(*start, "local.lr=1e-7")
    old, new = (read_spec(each.path / "model.safetensors") for each in (earlier, run))
    assert new.classes == ("A", "a", "c", "d")
    assert (new.size, new.mean, new.std, new.range) == (8, old.mean, old.std, old.range)
    assert new.windows and old.windows
    assert "new: 'A', 'a'" in said.text and "won't predict them: 'b'" in said.text
    before, after = weights(earlier), weights(run)
    assert torch.allclose(after["head.weight"][2:], before["head.weight"][1:], atol=1e-5)
    assert after["head.weight"][:2].abs().max() < 1e-5
    for name in ("embedding.weight", "backbone.conv2.weight"):
        assert torch.allclose(after[name], before[name], atol=1e-5)

    typed = train(*start, "data.size=12", "data.range=[0,60000]")
    new = read_spec(typed.path / "model.safetensors")
    assert (new.size, new.range, new.mean, new.windows) == (12, (0, 60000), old.mean, False)


@pytest.mark.parametrize("kept", ["model.frozen=true", "method=fedper"])
def test_clients_begin_with_the_earlier_layers_that_no_round_sends(train, kept):
    """With one client, a step and nothing to average, the loss shows the weights that it had."""
    earlier = train("local.epochs=8")
    one = ("clients=1", "method=fedavg", "seed=1", "eval.calibrate=false")
    shared, run = (train(f"model.init={earlier.path}", *one, *more) for more in ([], [kept]))
    if kept == "method=fedper":
        assert run.lines[0]["loss"] == pytest.approx(shared.lines[0]["loss"], rel=1e-4)
        return
    # A frozen BatchNorm uses its stored statistics, as it does when the earlier model predicts.
    data, network = load_dataset(RunFolder(run.path).config().data), load(earlier.path).network
    logits = network.head(network(torch.tensor(data.train.pixels)))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(data.train.labels))
    assert run.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-3)


def test_a_pretrained_model_goes_on_with_a_new_class(train, vit_weights, tmp_path):
    """Its tuned block, now frozen, is neither lost nor mistaken for the pretrained one."""
    small = ("method=fedquad_pretrained", "model.backbone=timm/test_vit", "runtime.precision=fp32")
    small += (f"model.weights={vit_weights(0)}", f"data.cache={tmp_path / 'cache'}")
    earlier = train(*small, "data.size=16", "model.tuned_blocks=1", "local.lr=0.01")
    more = write(tmp_path / "more", "abcd")
    start = (f"model.init={earlier.path}", f"data.path={more}", "model.tuned_blocks=0")
    run = train(*small, *start, "eval.untrained=true", "local.lr=1e-7")
    before, after = weights(earlier), weights(run)
    kept = [name for name in before if name.startswith(("backbone.", "embedding."))]
    assert kept and all(torch.allclose(after[name], before[name], atol=1e-5) for name in kept)
    model = load(run.path)
    assert "a" in {each.label for each in model.predict(more / "a")}
    assert evaluate(model)["retrieval"] == pytest.approx(run.summary["retrieval"], abs=0.01)


def test_an_enrolled_class_is_a_new_one(train, tmp_path, said):
    load(train().path).enrol(write(tmp_path / "few", "a")).save(tmp_path / "enrolled")
    more = write(tmp_path / "more", "abcd")
    run = train(f"model.init={tmp_path / 'enrolled'}", f"data.path={more}")
    assert "these classes are new: 'a'" in said.text and "can't be recognised" not in said.text
    assert not read_spec(run.path / "model.safetensors").enrolled


def test_it_resumes_without_the_earlier_run(train, drive):
    earlier = train()
    start = (f"model.init={earlier.path}", "model.frozen=true", "seed=1")
    whole, part = train(*start, "rounds=2"), train(*start)
    shutil.rmtree(earlier.path)
    assert drive(f"resume={part.path}", "rounds=2").model == whole.model
    (part.path / "init.safetensors").unlink()
    with pytest.raises(FedQuadError, match=r"init.safetensors is missing"):
        drive(f"resume={part.path}", "rounds=3")


def test_a_sweep_knows_the_earlier_model_by_its_content(train, images, quick, tmp_path):
    earlier, other, root = train(), train("seed=1"), tmp_path / "sweep"
    start = [f"model.init={earlier.path}", "data=custom", f"data.path={images}"]
    run = train(*start, f"output={root}/first")
    overrides = [*quick, *SMALL, *start, f"output={root}"]

    def resumes():
        return place_sweep([Job(compose(overrides), overrides, True)], tmp_path)[1][0].resume

    assert resumes() == str(run.path)
    (earlier.path / "model.safetensors").write_bytes(other.model)
    assert resumes() is None


def test_a_conflict_is_one_error_before_a_folder_is_made(train, tmp_path):
    earlier = train()
    (tmp_path / "half").write_bytes(earlier.model[:5000])
    for override, words in {
        "model.backbone=resnet18": "conflicts with model.init, whose model has model.backbone=cnn",
        "model.embedding=64": "whose model has model.embedding=128",
        "data.channels=3": "whose model has data.channels=1",
        "model.whiten=true": "whose first layer it would replace",
        f"model.init={tmp_path}/none": "model.init: .* does not exist",
        f"model.init={tmp_path}/half": "not a whole FedQuad model",
    }.items():
        with pytest.raises(FedQuadError, match=words):
            train(f"model.init={earlier.path}", override, f"output={tmp_path}/new")
    assert not (tmp_path / "new").exists()


def test_classes_that_the_earlier_model_knows_are_not_unseen(train, tmp_path):
    data = f"data.path={write(tmp_path / 'four', 'abcd')}"
    with pytest.raises(FedQuadError, match=r"data.unseen_classes.*'c', 'd'"):
        train(f"model.init={train().path}", data, "data.unseen_classes=0.5")
