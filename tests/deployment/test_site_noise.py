"""At real sites, summed products of few images get noise, or aren't sent."""

from unittest import mock

import numpy as np
import pytest
import torch
from membership import Sums, attacks
from safetensors.torch import load
from scipy.stats import kstest
from site_images import simulate, write_site

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.closed_form import denoised
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.privacy import noise
from fedquad_flwr.privacy.masks import Terms
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.statistics import feature_means, solved_layers

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=1 local.epochs=1 eval.untrained=false eval.calibrate=false runtime.precision=fp32 "
AT_A_SITE, SIMULATED = Threshold(5, sites=3, pooled=80, secret=bytes(range(32))), Threshold(5)
FEATURES = 96


class Given:
    """A network whose images are their own features."""

    mean = torch.zeros(1)
    spec = ModelSpec("cnn", FEATURES, True, False, tuple("abcd"), 8, 1, (0,), (1,))

    def eval(self):
        return self

    def read_out(self, rows, readout):
        return rows


def draw(images, seed):
    """Features about one of four centres."""
    rng, labels = np.random.default_rng(seed), torch.arange(images) % 4
    rows = torch.eye(4, FEATURES)[labels] + torch.tensor(rng.normal(0, 0.2, (images, FEATURES)))
    return rows.float(), labels


def means(rows, labels, threshold=AT_A_SITE):
    return feature_means("head", Given(), rows.split(32), labels, threshold)


def added(rows, labels, threshold=AT_A_SITE):
    exact = means(rows, labels, Threshold(threshold.least))
    return (means(rows, labels, threshold)["products"] - exact["products"]) * len(rows)


def test_the_noise_is_normal_and_as_large_as_its_samples_say():
    rows, labels = draw(40, 0)
    fine = np.linalg.eigvalsh(np.cov(rows.T, bias=True))[:-4].sum()
    deviation = fine * 1.5 * (1 - 80 / 960) ** 3 / 2**0.5
    first, second = np.triu_indices(FEATURES)
    products = added(rows, labels).numpy() / np.where(first == second, 2**0.5, 1)
    for each in (products, means(rows, labels)["noise"] * 40):
        assert kstest(each / deviation, "norm").pvalue > 0.01


def test_asking_again_gives_the_same_noise_and_anything_else_gives_other_noise():
    rows, labels = draw(40, 0)
    first = added(rows, labels)
    assert torch.equal(added(rows, labels), first)
    for other in (
        added(rows * 0.999, labels),
        added(rows, labels, AT_A_SITE._replace(sites=4)),
        added(rows, labels, AT_A_SITE._replace(secret=bytes(32))),
    ):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.06


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_it_hides_the_images_whatever_the_features_scale(scale):
    rows, labels = draw(200, 0)
    rows, is_member = rows * scale, np.arange(200) < 100
    all_the_noise = AT_A_SITE._replace(sites=2, pooled=100)
    for threshold, lowest, highest in ((SIMULATED, 0.99, 1), (all_the_noise, 0.5, 0.75)):
        sums = Sums.of(means(rows[:100], labels[:100], threshold), 100)
        assert lowest <= attacks(sums, rows, labels, is_member)["leverage"] <= highest


def test_images_that_the_threshold_leaves_out_hide_nobody():
    rows, labels = draw(480, 0)
    plenty = AT_A_SITE._replace(pooled=960)
    assert not added(rows, labels, plenty).any()
    labels[:4] = 0  # only this class now reaches the server's threshold
    assert added(rows, labels, plenty._replace(least=121)).std() > 0.1
    assert added(rows, labels, plenty._replace(least=480)).std() > 1


def test_after_a_dropout_the_others_add_the_noise_that_their_images_need(near, root, monkeypatch):
    def fail(task, reply):
        if task.kind == "read_out":
            reply.error = "killed"

    spy = mock.Mock(wraps=noise.own_variance)
    monkeypatch.setattr(noise, "own_variance", spy)
    near.connect_all(root).nodes["west"].garble = fail
    near.run(QUICK + "model.readout=head")
    assert [each.args for each in spy.call_args_list] == [(72, 128, 3)] * 3 + [(44, 128, 2)] * 2
    steps = [task.kind for node, task, _ in near.traffic if node.name == "east"]
    assert steps[steps.index("read_out") :][:3] == ["read_out", "read_out", "reveal"]


def test_a_server_cannot_claim_more_images_to_get_less_noise(near, root, monkeypatch):
    def inflated(images, **rest):
        return Terms(images=images and images | {"east": 10**6}, **rest)

    monkeypatch.setattr("fedquad_flwr.deployment.secure_sum.Terms", inflated)
    near.connect(root / "east"), near.connect(root / "west")
    with pytest.raises(FedQuadError, match="'east': it has fewer images than the sum counts on"):
        near.run(QUICK + "model.readout=head")
    assert near.traffic[-1][1].kind == "read_out"


def test_a_denoised_covariance_is_positive_and_nearer_than_a_clipped_one():
    truth = torch.diag(10 / torch.arange(1, FEATURES + 1.0)).double()
    noisy, _ = noise.with_noise(truth, 0.2, bytes(32))
    values, axes = torch.linalg.eigh(noisy)
    clipped, found = axes * values.clamp_min(0) @ axes.T, denoised(noisy, 0.2)
    assert torch.linalg.eigvalsh(found).min() > 0
    assert (found - truth).norm() < 0.7 * (clipped - truth).norm()


def test_the_solver_allows_for_the_noise():
    (rows, labels), (test, truth) = draw(100, 0), draw(2000, 1)
    head = solved_layers(means(rows, labels), 100, Given.spec, "head")
    predicted = (test @ head["head.weight"].T + head["head.bias"]).argmax(1)
    assert (predicted == truth).double().mean() > 0.98


@pytest.mark.parametrize(("features", "differ"), [(128, {"head.weight", "head.bias"}), (3, set())])
def test_a_rehearsal_differs_in_its_head_unless_the_images_are_plenty(
    near, root, tmp_path, features, differ
):
    overrides = f"{QUICK} model.readout=head model.embedding={features}"
    near.connect_all(root).run(overrides)
    simulate(root, tmp_path / "simulated", overrides)
    ours, theirs = load(near.model()), load((tmp_path / "simulated/model.safetensors").read_bytes())
    assert {key for key in ours if not ours[key].equal(theirs[key])} == differ


def test_too_few_patches_are_not_sent(near, tmp_path, caplog):
    """Each site has 16 training images of 4 patches, for 27 values in a patch."""
    root, overrides = tmp_path / "images", QUICK + "model.whiten=true data.size=4"
    for name in "ab":
        near.connect(write_site(root / name, {"cat": 10, "dog": 10}))
    near.run(overrides)
    simulate(root, tmp_path / "simulated", overrides)
    sent = [reply.tensors for _, task, reply in near.computed if task.kind == "whiten"]
    assert len(sent) == 2 and not any(each.any() for reply in sent for each in reply.values())
    assert caplog.text.count("the first layer is not whitened") == 2
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
