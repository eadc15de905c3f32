"""Runs at real sites are pooled in a report only if the sites had the same images."""

import shutil

from PIL import Image
from site_images import write_site


def test_a_moved_copy_has_the_same_id_and_a_mirrored_image_not(near, root, tmp_path, no_page):
    near.connect(root / "west")

    def data_id(folder):
        near.connect(folder)
        quick = "rounds=0 faults.connect_timeout=5 eval.untrained=false"
        return near.start(f"output={tmp_path}/runs/{folder.parent.name} {quick}")["data_id"]

    first = write_site(tmp_path / "first/east", {"cat": 10, "dog": 10})
    moved, changed = (shutil.copytree(first, tmp_path / x / "east") for x in ("moved", "changed"))
    path = changed / "train/cat/patient-0.png"  # the counts and the pixels' moments stay the same
    Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    assert data_id(first) == data_id(moved) != data_id(changed)
