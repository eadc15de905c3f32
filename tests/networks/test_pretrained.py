"""`method=fedquad_pretrained`, with a small transformer whose weights the tests write."""

import hashlib
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import normalize, one_hot

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.models.closed_form import discriminant, solved_head
from fedquad_flwr.models.network import Network
from fedquad_flwr.runs.earlier_file import with_earlier_model


@pytest.fixture
def small(vit_weights, tmp_path):
    """Overrides for 200 digits, and a cache of the test's own."""
    digits, path = load_digits(), tmp_path / "digits.npz"
    np.savez(
        path,
        train_images=(digits.images[:200] * 15).astype(np.uint8),
        train_labels=digits.target[:200],
    )
    return [
        *("method=fedquad_pretrained", "model.backbone=timm/test_vit", "data.size=16"),
        *(f"model.weights={vit_weights(0)}", f"data.cache={tmp_path / 'cache'}"),
        *("data=custom", f"data.path={path}", "clients=2", "participation=1"),
        "runtime.precision=fp32",
    ]


def test_the_untrained_embedding_is_the_backbones_own(federation, small, vit_weights):
    run = federation(*small, "data.channels=3", "data.size=160")
    plain = timm.create_model("test_vit", checkpoint_path=vit_weights(0)).eval()
    plain.reset_classifier(0)
    pixels = torch.tensor(run.population.dataset.test.pixels[:3])
    mean, std = (torch.tensor(plain.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = normalize(plain(((pixels / 255 - mean) / std).permute(0, 3, 1, 2)))
    torch.testing.assert_close(run.replica.network(pixels), expected)
    assert run.population.spec.weights == hashlib.sha256(vit_weights(0).read_bytes()).hexdigest()


def test_the_final_model_keeps_the_embedding_that_the_rounds_trained(federation, small):
    run = federation(*small, rounds=2)
    trained, final = run.replica.named(run.state.weights), run.final_model()
    assert torch.equal(final.network.embedding.weight, trained["embedding.weight"])
    assert not torch.equal(trained["embedding.weight"], torch.eye(64))
    assert final.evaluation.summary["accuracy"]["head"] > 60  # of ten classes


def test_the_solved_head_is_a_linear_discriminant():
    """With many images the shrinkage vanishes, and scikit-learn's has none."""
    labels = torch.randint(3, (20_000,))
    rows = (torch.randn(20_000, 4) + torch.randn(3, 4)[labels]) @ (torch.eye(4) + 0.3)
    members, count = one_hot(labels).float(), len(labels)
    head = solved_head(
        discriminant, members.T @ rows / count, members.mean(0), rows.T @ rows / count, count
    )
    ours = (rows @ head["head.weight"].T + head["head.bias"]).softmax(1)
    theirs = LinearDiscriminantAnalysis().fit(rows, labels).predict_proba(rows)
    np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.parametrize("tuned", [0, 1])
def test_another_run_on_the_same_images_computes_no_features(drive, small, monkeypatch, tuned):
    seen, compute = set(), Network.frozen_part

    def counted(network, pixels, wide):
        seen.update(image.numpy().tobytes() for image in pixels)
        return compute(network, pixels, wide)

    monkeypatch.setattr(Network, "frozen_part", counted)
    small += [f"model.tuned_blocks={tuned}", "rounds=1", "local.epochs=1"]
    drive(*small)
    assert len(seen) >= 200
    seen.clear()
    drive(*small, "seed=1", "clients=3", "data.test_fraction=0.3", "eval.untrained=true")
    assert len(seen) == 1  # the made-up image that names the cache's file


def test_tuning_changes_the_last_blocks_alone_and_the_model_needs_no_weights_file(
    drive, small, vit_weights, tmp_path, no_hub
):
    file = shutil.copy(vit_weights(0), tmp_path / "gone.safetensors")
    run = drive(*small, f"model.weights={file}", "model.tuned_blocks=2", "data.channels=3")
    file.unlink()
    before, model = load_file(vit_weights(0)), load(run.path, "cpu")
    changed = {
        name.split(".")[1] if name.startswith("blocks") else name.split(".")[0]
        for name, tensor in model.network.backbone.state_dict().items()
        if name != "pos_embed" and not torch.equal(tensor, before[name])  # which is resampled
    }
    assert changed == {"4", "5", "norm"}
    _, embeddings = model.embed(tmp_path / "digits.npz")
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, rtol=1e-5)
    assert str(tmp_path).encode() not in run.model
    # The blocks take small steps, also where a later run only inherits them.
    method, init = "method=fedquad_pretrained", f"model.init={run.path}"
    for typed in ([method, "model.tuned_blocks=2"], [method, "model.backbone=timm/test_vit", init]):
        assert with_earlier_model(Job(compose(typed), typed)).local.lr == 0.00005


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.weights=null", r"can't be downloaded.*model\.weights=FILE"),
        ("model.weights={folder}/absent", "absent can't be read"),
        ("model.weights={folder}/pickled.pth", "can't load timm/test_vit from"),
        ("model.weights={folder}/other.safetensors", "can't load timm/test_vit from"),
        ("model.tuned_blocks=7", "has 6 blocks"),
        ("model.readout=mirrored", "needs model.unit_length=false"),
        ("model.backbone=cnn", "needs a pretrained backbone"),
    ],
)
def test_a_mistake_is_one_clear_error(federation, small, tmp_path, no_hub, override, message):
    torch.save({"cls_token": torch.zeros(1, 1, 64)}, tmp_path / "pickled.pth")
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(FedQuadError, match=message):
        federation(*small, override.format(folder=tmp_path))


@pytest.mark.parametrize(
    ("override", "times"),
    [("data.size=32", 1), ("data.size=8", 0), ("method=fedquad_pretrained", 0)],
)
def test_another_method_on_few_photos_mentions_this_one(drive, small, said, override, times):
    own = [each for each in small if each.startswith("data") and "size" not in each]
    settings = small if "method" in override else own
    drive(*settings, override, "rounds=0", "eval.untrained=false", "eval.scores=[head]")
    assert said.text.count("method=fedquad_pretrained is usually") == times


def test_a_later_run_goes_on_from_the_embedding(drive, small):
    """It needs no `method=`: the earlier model's settings come with it."""
    first = drive(*small, "rounds=1", "eval.untrained=false")
    data = [each for each in small if not each.startswith(("method", "model.backbone"))]
    slowly = ("rounds=1", "local.epochs=1", "local.lr=1e-7", "eval.untrained=false")
    later = drive(*data, f"model.init={first.path}", *slowly)
    before, after = (load(run.path, "cpu").network for run in (first, later))
    assert (after.spec.readout, after.spec.unit_length) == ("head", True)
    torch.testing.assert_close(after.embedding.weight, before.embedding.weight, atol=1e-5, rtol=0)
