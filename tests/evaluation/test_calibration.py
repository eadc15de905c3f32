"""The temperature and the calibration error, on logits whose true probabilities are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedquad_flwr.data.dataset import Images
from fedquad_flwr.evaluation import calibration
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec

CLASSES = 5


@pytest.fixture
def network(monkeypatch):
    """Its "pixels" are its embeddings, and those are its logits."""
    monkeypatch.setattr(calibration, "embed", lambda _, values, rows: torch.tensor(values[rows]))
    built = Network(ModelSpec("cnn", CLASSES, True, False, tuple("abcde"), 8, 1, (0.0,), (1.0,)))
    built.head.load_state_dict({"weight": torch.eye(CLASSES), "bias": torch.zeros(CLASSES)})
    return built


def drawn(seed, count, scale=1.0):
    """Labels drawn from the softmax of some logits, and those logits times `scale`."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, CLASSES))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return Images((scale * logits).astype(np.float32), labels)


def sums_of(network, images, rows=None, centres=None):
    rows = np.arange(len(images)) if rows is None else rows
    return calibration.confidence_sums(network, centres, [(images, rows)])


@pytest.mark.parametrize("scale", [0.002, 0.3, 1, 7, 5000])
def test_the_temperature_undoes_any_scale(network, scale):
    found = calibration.fit(sums_of(network, drawn(0, 8000, scale)))
    assert (found["temperature"], found["power"]) == (pytest.approx(scale, rel=0.06), 1)


@pytest.mark.parametrize("power", [0.5, 0.65, 1.25])
def test_the_power_undoes_what_no_temperature_can(network, power):
    true = drawn(0, 8000)
    lags = true.pixels.max(1, keepdims=True) - true.pixels
    bent = Images(7 - (3 * lags) ** (1 / power), true.labels)
    found = calibration.fit(sums_of(network, bent))
    assert (found["temperature"], found["power"]) == (pytest.approx(3, rel=0.06), power)
    spec = calibration.with_calibration(network.spec, found)
    chances = calibration.calibrated(torch.tensor(bent.pixels), spec).softmax(1)
    torch.testing.assert_close(chances, torch.tensor(true.pixels).softmax(1), atol=0.02, rtol=0)
    assert calibration.fit(sums_of(network, bent, np.arange(999)))["power"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_clients_sums_add_up_to_those_of_the_pooled_images(network, seed):
    images, rng = drawn(seed, 300), np.random.default_rng(seed)
    shares = np.split(rng.permutation(300), np.sort(rng.integers(300, size=4)))
    parts = [sums_of(network, images, rows) for rows in shares]
    total = calibration.total(parts, calibration.no_confidence_sums())
    torch.testing.assert_close(total, sums_of(network, images), rtol=1e-6, atol=0)


def test_being_right_on_every_image_does_not_make_it_certain(network):
    images = drawn(0, 48)
    images.labels[:] = images.pixels.argmax(1)
    temperature = calibration.fit(sums_of(network, images))["temperature"]
    confidence = (torch.tensor(images.pixels) / temperature).softmax(1).amax(1).mean()
    assert confidence == pytest.approx(49 / 50, abs=0.003)


def test_being_wrong_on_every_image_makes_it_a_guess(network):
    images = drawn(0, 48)
    images.labels[:] = images.pixels.argmin(1)
    temperature = calibration.fit(sums_of(network, images))["temperature"]
    assert (torch.tensor(images.pixels) / temperature).softmax(1).max() < 1 / CLASSES + 0.001


@pytest.mark.parametrize("count", [0, 19])
def test_too_few_images_give_no_temperature(network, count):
    assert calibration.fit(sums_of(network, drawn(0, 30), np.arange(count)))["temperature"] is None


def test_class_centres_are_calibrated_though_a_class_has_none(network):
    network.head, images, centres = None, drawn(0, 990), 30 * torch.eye(CLASSES)
    centres[4] = torch.nan
    temperature = calibration.fit(sums_of(network, images, centres=centres))["temperature"]
    squares = (torch.tensor(images.pixels)[:, None] - centres[:4]).square().sum(2)
    confidence, predicted = (-squares / temperature).softmax(1).max(1)
    assert confidence.mean() == pytest.approx(
        np.mean(predicted.numpy() == images.labels), abs=0.005
    )


@pytest.mark.parametrize("temperature", [None, 0.001, 3.0])
def test_the_error_is_the_usual_one_of_15_bins(network, temperature):
    images = drawn(1, 500)
    logits, labels = torch.tensor(images.pixels), torch.tensor(images.labels)
    confidence, predicted = (logits / (temperature or 1)).softmax(1).max(1)
    expected = 0
    for i in range(15):
        inside = (confidence > i / 15) & (confidence <= (i + 1) / 15)
        if inside.any():
            gap = confidence[inside].mean() - (predicted == labels)[inside].float().mean()
            expected += 100 * inside.float().mean() * gap.abs()
    spec = replace(network.spec, temperature=temperature)
    sums = calibration.gap_sums(network.head, spec, logits, labels)
    assert calibration.calibration_error(sums) == pytest.approx(float(expected), abs=0.001)
