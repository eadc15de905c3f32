"""`fedquad search`, against scikit-learn's nearest neighbours."""

import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from fedquad_flwr.inference import Model, index, load

RUN, GALLERY, QUERIES = "outputs/run", "scans/train", "scans/test/=1+1"


@pytest.fixture
def embedded(monkeypatch):
    """The names of the images that have gone through a network."""
    seen, original = [], Model.embedded

    def counting(self, images):
        for names, embeddings in original(self, images):
            seen.extend(names)
            yield names, embeddings

    monkeypatch.setattr(Model, "embedded", counting)
    return seen


@pytest.fixture
def other(tmp_path):
    """A model of the same shape, with other weights."""
    model = load(RUN, "cpu")
    with torch.no_grad():
        model.network.embedding.weight.mul_(1.5)
    model.save(tmp_path / "other")
    return tmp_path / "other"


def test_every_form_of_a_gallery_gives_the_true_neighbours(fedquad, table, tmp_path):
    model = load(RUN, "cpu")
    (paths, points), (queries, wanted) = model.embed(GALLERY), model.embed(QUERIES)
    distances, rows = NearestNeighbors().fit(points.astype(float)).kneighbors(wanted, 3)
    expected = [
        [query, str(rank), paths[row]]
        for query, found in zip(queries, rows, strict=True)
        for rank, row in enumerate(found, 1)
    ]
    fedquad("embed", RUN, GALLERY, "-o", tmp_path / "z.npz")
    (tmp_path / "z.csv").write_text(fedquad("embed", RUN, GALLERY).out)
    np.savez(tmp_path / "released.npz", paths=paths, embeddings=points)
    for gallery in (GALLERY, *tmp_path.iterdir()):
        found = table(fedquad("search", RUN, QUERIES, "--gallery", gallery, "-k", 3).out)
        assert list(found[0]) == ["query", "rank", "path", "distance"]
        np.testing.assert_allclose(
            [float(row.pop("distance")) for row in found], distances.ravel(), atol=1e-5
        )
        assert [list(row.values()) for row in found] == expected


def test_an_image_finds_itself_and_a_small_gallery_gives_all_it_has():
    paths = sorted(map(str, Path(QUERIES).iterdir()))[:3]
    found = load(RUN).gallery(paths).search(paths[1], k=10)
    assert [each.rank for each in found] == [1, 2, 3]
    assert found[0].path == paths[1] and found[0].distance < 1e-5


def test_only_new_and_changed_images_are_embedded_again(tmp_path, embedded, other, caplog):
    folder, model = shutil.copytree(QUERIES, tmp_path / "gallery"), load(RUN, "cpu")
    model.gallery(folder), model.gallery(folder)
    assert len(embedded) == 20
    embedded.clear()
    Image.new("RGB", (9, 9), "red").save(folder / "0.png")
    Image.new("RGB", (9, 9), "blue").save(folder / "new.png")
    (folder / "2.png").unlink()
    (folder / "broken.png").touch()
    gallery = model.gallery(folder)
    assert [Path(each).name for each in embedded] == ["0.png", "new.png"]
    assert "broken.png" in caplog.text
    (folder / "broken.png").unlink()
    for each in (model, load(other, "cpu")):
        paths, expected = each.embed(folder)
        np.testing.assert_allclose(each.gallery(folder).embeddings, expected, atol=1e-5)
        assert gallery.paths == paths


def test_an_npz_of_images_is_kept_and_shown_too(fedquad, table, tmp_path, embedded):
    colours = np.array([[250, 0, 0], [0, 250, 0], [0, 0, 250]], np.uint8)
    np.savez(tmp_path / "a.npz", images=np.tile(colours[:, None, None], (1, 12, 12, 1)))
    Image.new("RGB", (9, 9), (0, 240, 0)).save(query := tmp_path / "<script>.png")
    for _ in range(2):
        words = ("--gallery", tmp_path / "a.npz", "-k", 1, "--page", tmp_path / "p.html")
        [row] = table(fedquad("search", RUN, query, *words).out)
    assert row["path"] == f"{tmp_path}/a.npz:images[1]" and len(embedded) == 3 + 2
    page = (tmp_path / "p.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;.png" in page
    jpegs = map(base64.b64decode, re.findall(r'base64,([^"]+)', page))
    shown = [Image.open(io.BytesIO(each)).getpixel((5, 5)) for each in jpegs]
    np.testing.assert_allclose(shown, [(0, 240, 0), (0, 250, 0)], atol=3)


def test_embeddings_of_another_model_are_refused(fedquad, other, tmp_path):
    fedquad("embed", other, GALLERY, "-o", tmp_path / "z.npz")
    (tmp_path / "z.csv").write_text(fedquad("embed", other, GALLERY).out)
    np.savez(tmp_path / "narrow.npz", paths=["gone.png"], embeddings=np.ones((1, 3)))
    for name in ("z.npz", "z.csv", "narrow.npz"):
        out, err = fedquad("search", RUN, QUERIES, "--gallery", tmp_path / name, status=1)
        assert "another model" in err and not out


def test_bad_arguments_get_one_line_and_cost_no_file(fedquad, tmp_path):
    np.savez(tmp_path / "short.npz", paths=["a"], embeddings=np.ones((2, 16)))
    np.savez(tmp_path / "nan.npz", paths=["a"], embeddings=np.full((1, 16), np.nan))
    (tmp_path / "mine.html").write_text("mine")
    (tmp_path / "empty").mkdir()
    causes = {
        ("absent", "--gallery", GALLERY): "absent does not exist",
        (QUERIES, "--gallery", "absent"): "absent does not exist",
        (QUERIES, "--gallery", tmp_path / "empty"): "holds no images",
        (QUERIES, "--gallery", tmp_path / "short.npz"): "for each of its paths",
        (QUERIES, "--gallery", tmp_path / "nan.npz"): "not finite",
        (QUERIES, "--gallery", GALLERY, "--page", tmp_path / "mine.html"): "choose another name",
    }
    for words, cause in causes.items():
        err = fedquad("search", RUN, *words, status=1).err
        assert cause in err and err.count("\n") == 1
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.parametrize("width", [7, 24])
def test_the_approximate_index_finds_nearly_all_neighbours(monkeypatch, width):
    monkeypatch.setattr(index, "WORTH_CODING", 0)
    rng = np.random.default_rng(width)
    clusters = 100 + 5 * rng.normal(size=(10, width))
    points = (rng.choice(clusters, 20_050) + rng.normal(size=(20_050, width))).astype(np.float32)
    queries, points = points[:50], points[50:]
    distances, rows = NearestNeighbors().fit(points.astype(float)).kneighbors(queries, 10)
    for exact in (True, False):
        built = index.Index(points, exact)
        assert (built.codes is None) == exact
        found, apart = map(np.array, zip(*built.nearest(queries, 10), strict=True))
        assert (found == rows).mean() >= (1 if exact else 0.98)
        np.testing.assert_allclose(apart[found == rows], distances[found == rows], rtol=1e-5)
