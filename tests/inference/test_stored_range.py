"""A model shows new images as it was shown its training images."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fedquad_flwr.inference import load
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.runs.model_file import save_model

SPEC = ModelSpec("cnn", 8, True, False, ("a", "b"), 8, 1, (90.0,), (40.0,))
LEVELS = np.arange(64, dtype=np.uint8).reshape(8, 8)


def model(folder, **settings):
    save_model(
        folder / "m.safetensors", initial_network(replace(SPEC, **settings), 0), None, "fp32"
    )
    return load(folder / "m.safetensors", "cpu")


@pytest.mark.parametrize(
    ("pixel_range", "seen"),
    [
        ((0.0, 2550.0), LEVELS + 100),
        ((), np.rint(LEVELS * (255 / 63))),  # trained on 8 bits: by the image's own values
        (None, np.rint((LEVELS + 100) / 25.7)),  # format 1: by the type
    ],
)
def test_files_arrays_and_opened_images_are_scaled_by_the_models_range(tmp_path, pixel_range, seen):
    deep, trained = LEVELS.astype(np.uint16) * 10 + 1000, model(tmp_path, range=pixel_range)
    tifffile.imwrite(tmp_path / "a.tif", deep)
    np.savez(tmp_path / "a.npz", images=deep[None])
    given = [tmp_path / "a.tif", tmp_path / "a.npz", deep, Image.fromarray(deep)]
    expected = trained.network(torch.tensor(seen.astype(np.uint8))[None, ..., None]).detach()
    np.testing.assert_allclose(trained.embed(given)[1], expected.expand(4, -1), atol=1e-5)


@pytest.mark.parametrize("dim", [LEVELS / 255, LEVELS.astype(np.int64), LEVELS.astype(np.float32)])
def test_a_dim_8_bit_image_in_a_wider_type_is_not_brightened(tmp_path, dim):
    embeddings = model(tmp_path, range=()).embed([LEVELS, dim])[1]
    np.testing.assert_allclose(*embeddings, atol=1e-5)


def test_the_temperature_divides_the_odds(tmp_path):
    def log_odds(**settings):
        (share,) = (each.confidence for each in model(tmp_path, **settings).predict([LEVELS]))
        return np.log(share / (1 - share))

    assert log_odds(temperature=0.25) == pytest.approx(4 * log_odds(), rel=1e-3)
