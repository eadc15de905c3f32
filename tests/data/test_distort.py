"""The strong augmentations, one part at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from fedquad_flwr.data.distort import DISTORTIONS, DRAWS, LEVELS, Distortion, distort

NONE = Distortion(1, 1, 0, 0, 0, 0, 0, 0, 0)
IMAGE = np.random.default_rng(0).integers(70, 170, size=(16, 16, 3), dtype=np.uint8)
PICTURE = Image.fromarray(IMAGE)
TOP, MIDDLE = LEVELS - 1, LEVELS // 2


@pytest.mark.parametrize(
    ("change", "draws", "expected"),
    [
        ({}, {}, IMAGE),
        ({}, {4: 0}, IMAGE[:, ::-1]),
        ({"degrees": 90}, {5: TOP}, np.rot90(IMAGE)),
        (
            {"least_area": 0.25},
            {0: 0, 2: 0, 3: TOP},
            PICTURE.resize((16, 16), Image.Resampling.BILINEAR, (0, 8, 8, 16)),
        ),
        ({"jittered": 1, "jitter": 0.4}, {8: TOP}, ImageEnhance.Brightness(PICTURE).enhance(1.4)),
        ({"jittered": 1, "jitter": 0.4}, {9: 0}, ImageEnhance.Contrast(PICTURE).enhance(0.6)),
        ({"jittered": 1, "jitter": 0.4}, {10: 0}, ImageEnhance.Color(PICTURE).enhance(0.6)),
        ({"jittered": 0.4, "jitter": 0.4}, {8: TOP}, IMAGE),
        ({"grey": 1}, {}, PICTURE.convert("L").convert("RGB")),
        ({"cutout": 0.5}, {}, np.where(np.pad(np.ones((8, 8)), 4)[..., None], 128, IMAGE)),
    ],
)
def test_each_part_is_what_pillow_or_numpy_does(change, draws, expected):
    column = torch.tensor([[draws.get(row, MIDDLE)] for row in range(DRAWS)])
    found = distort(torch.from_numpy(IMAGE)[None], column, replace(NONE, **change))[0]
    assert np.abs(found.numpy().astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("name", DISTORTIONS)
def test_each_image_changes_by_its_own_draws_alone(name, channels):
    pixels = torch.randint(256, (1, 9, 9, channels), dtype=torch.uint8).expand(6, -1, -1, -1)
    draws = torch.randint(LEVELS, (DRAWS, 6))
    batch = distort(pixels, draws, DISTORTIONS[name])
    assert (batch.shape, len(batch.unique(dim=0))) == (pixels.shape, 6)
    alone = distort(pixels[:1], draws[:, 3:4], DISTORTIONS[name])
    assert (alone.int() - batch[3]).abs().max() <= 1
