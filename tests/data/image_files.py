"""Small image files for tests. A flat image's grey level tells which one it is."""

import numpy as np
from PIL import Image

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.load import load_dataset


def write(path, level=0, side=8):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((side, side), level, np.uint8)).save(path)
    return path


def fill(root, counts):
    """{folder: number of images}; every image gets a level of its own."""
    level = 0
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            write(root / folder / f"{i}.png", level)
            level += 1
    return root


def load(path, name="custom", **settings):
    return load_dataset(DataConfig(name, str(path), **settings))


def rows(dataset, split):
    """Each image's level and class name."""
    images = getattr(dataset, split)
    names = [dataset.classes[i] for i in images.labels]
    return list(zip(images.pixels[:, 0, 0, 0].tolist(), names, strict=True))
