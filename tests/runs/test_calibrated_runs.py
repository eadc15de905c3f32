"""A run's confidences, as `predict` gives them."""

import numpy as np
import pytest

from fedquad_flwr.inference import load
from fedquad_flwr.inference.evaluate import evaluate

EVERYONE = ("clients=2", "participation=1", "partition=iid", "local.epochs=1")


def noisy(count, seed):
    """Four classes, each with a quarter of the image a little brighter."""
    labels = np.arange(count) % 4
    pixels = np.random.default_rng(seed).normal(120, 30, (count, 4, 16))
    pixels[np.arange(count), labels] += 12
    return pixels.clip(0, 255).astype(np.uint8).reshape(count, 8, 8), labels


def own_data(path, **splits):
    arrays = {}
    for split, (images, labels) in splits.items():
        arrays |= {f"{split}_images": images, f"{split}_labels": labels}
    np.savez(path, **arrays)
    return "data=custom", f"data.path={path}"


@pytest.mark.parametrize("method", ["fedquad", "fedquad_plus", "fedquad_no_ce"])
def test_the_confidence_is_the_accuracy(drive, tmp_path, method):
    images, labels = test = noisy(1000, 2)
    data = own_data(tmp_path / "own.npz", train=noisy(200, 0), val=noisy(1000, 1), test=test)
    run = drive(*data, *EVERYONE, f"method={method}")
    model = load(run.path)
    _, predicted, confidence = map(np.array, zip(*model.predict(list(images)), strict=True))
    gaps = confidence - (predicted.astype(int) == labels)
    assert abs(gaps.mean()) < 0.04

    error = 100 * np.abs(np.bincount(np.ceil(confidence * 15).astype(int), gaps)).sum() / 1000
    assert run.summary["calibration_error"] == pytest.approx(error, abs=0.1)
    assert evaluate(model)["calibration_error"] == pytest.approx(error, abs=0.1)
    assert run.summary["calibration"]["source"] == "validation images"
    assert run.summary["train_images"] == 200

    assert 40 <= sum(each.unknown for each in model.answers(noisy(1000, 1)[0])) <= 50
    means = model.embed(noisy(200, 0)[0])[1].reshape(50, 4, -1).mean(0)
    assert np.linalg.norm(model.centres.cpu().numpy() - means) < 0.02 * np.linalg.norm(means)


def test_test_images_have_no_say_in_the_model(drive, tmp_path):
    train, (images, labels) = noisy(200, 0), noisy(40, 1)
    first, second = (
        drive(*own_data(tmp_path / f"{i}.npz", train=train, test=test), *EVERYONE, "rounds=1")
        for i, test in enumerate([(images, labels), (images // 2, labels[::-1])])
    )
    assert first.model == second.model
    assert first.summary["calibration"]["source"] == "held-out images"
    assert (first.summary["calibration"]["images"], first.summary["train_images"]) == (20, 180)


def test_an_extended_run_keeps_its_images_and_calibrates_on_none_that_it_trained_on(
    drive, tmp_path
):
    data = own_data(tmp_path / "own.npz", train=noisy(200, 0), test=noisy(40, 1))
    run = drive(*data, *EVERYONE, "clients=4", "participation=0.5", "rounds=1")
    assert run.summary["calibration"]["source"] == "clients that never trained"
    assert run.summary["calibration"]["images"] == 100

    drive(f"resume={run.path}", "rounds=6")
    assert len({client for line in run.lines for client in line["clients"]}) == 4
    assert run.summary["calibration"]["temperature"] is run.summary["calibration"]["source"] is None
    assert run.summary["train_images"] == 200


def test_published_data_gives_up_no_images(drive, said):
    run = drive(*EVERYONE, "rounds=1", "eval.scores=[head]")
    assert run.summary["train_images"] + run.summary["test_images"] == 1797
    assert run.summary["calibration"]["temperature"] is None
    assert load(run.path).network.spec.temperature is None
    assert run.summary["calibration_error"] > 0
    assert "the model is uncalibrated" in said.text
