"""Made-up scans in which each finding is a bright band, and their manifests."""

import csv

import numpy as np
from PIL import Image

FINDINGS = ("Edema", "Mass", "Pleural Effusion")


def write_scans(folder, count, chances=(0.3, 0.4, 0.5), single=False):
    """Returns each file's row of 0 and 1. With `single`, an image has one finding at most."""
    rng, truth = np.random.default_rng(list(folder.name.encode())), {}
    folder.mkdir(parents=True)
    for i in range(count):
        row = (rng.random(len(FINDINGS)) < chances).astype(int)
        row = row * (row.cumsum() == 1) if single else row
        pixels = rng.integers(150, size=(12, 12)) + 22 * row.repeat(4)[:, None]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.png")
        truth[folder / f"{i}.png"] = row
    return truth


def write_manifest(path, truth, test_every=3, columns=False):
    """As lists like NIH's, or with a column for each finding like CheXpert's."""
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "site", "split", *(FINDINGS if columns else ["Finding Labels"])])
        for image, row in truth.items():
            listed = "|".join(np.array(FINDINGS)[row == 1]) or "No Finding"
            split = "train" if int(image.stem) % test_every else "test"
            rows.writerow([image, image.parent.name, split, *(row if columns else [listed])])
    return path


def of_the_test_split(truth, test_every=3):
    return {image: row for image, row in truth.items() if not int(image.stem) % test_every}
