"""`predict` and an ONNX file apply a model's temperature and power."""

from dataclasses import replace

import numpy as np
import pytest

from fedquad_flwr.inference import load
from fedquad_flwr.inference.export import export_onnx


def test_both_give_the_documented_probabilities(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = load("headless.safetensors", "cpu")  # its first class has no centre
    model.network.spec = replace(model.network.spec, temperature=0.02, power=0.65)
    pixels = np.random.default_rng(0).integers(150, size=(9, 12, 12, 3), dtype=np.uint8)
    export_onnx(model, file := tmp_path / "m.onnx")
    _, found, embeddings = onnxruntime.InferenceSession(file).run(None, {"pixels": pixels})

    squares = np.square(embeddings[:, None] - model.centres[1:].numpy()).sum(2)
    odds = np.exp(-((squares - squares.min(1, keepdims=True)) ** 0.65) / 0.02)
    expected = np.pad(odds / odds.sum(1, keepdims=True), [(0, 0), (1, 0)])
    assert np.any((expected > 0.55) & (expected < 0.99))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    confidences = [each.confidence for each in model.predict(list(pixels))]
    np.testing.assert_allclose(confidences, expected.max(1), atol=1e-3)
