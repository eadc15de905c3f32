"""The files that `fedquad embed` writes, and whether they are of a given model."""

import csv
import io
import logging
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.geometry import subsample
from fedquad_flwr.files import write_atomically
from fedquad_flwr.inference.inputs import pictures_named

if TYPE_CHECKING:
    from fedquad_flwr.inference.model import Model

log = logging.getLogger(__name__)

CHECKED = 16  # images that are embedded again, where a file doesn't name its model
TOLERANCE = 0.02  # of an embedding's length, since a GPU or bf16 rounds differently


def save_embeddings(path: Path, model: "Model", paths: list[str], embeddings: np.ndarray) -> None:
    np.savez(content := io.BytesIO(), paths=paths, embeddings=embeddings, model=model.embedding_id)
    write_atomically(path, content.getvalue())


def holds_embeddings(path: Path) -> bool:
    """As against images: an .npz or a CSV file may be either."""
    if not path.is_file():
        return False
    if is_zipfile(path):
        with ZipFile(path) as archive:
            return "embeddings.npy" in archive.namelist()
    with path.open("rb") as file:
        return file.readline(9).startswith((b"path,z0,", b"path,z0\n"))


def load_embeddings(path: Path, model: "Model") -> tuple[np.ndarray, np.ndarray]:
    """The paths and the float32 embeddings. Those of another model are refused."""
    try:
        paths, embeddings, made_by = _read_npz(path) if is_zipfile(path) else _read_csv(path)
        if embeddings.ndim != 2 or paths.shape != embeddings.shape[:1] or not len(paths):
            raise ValueError("it needs one row of embeddings for each of its paths")
        if not np.isfinite([embeddings.min(), embeddings.max()]).all():
            raise ValueError("some embeddings are not finite")
    except (BadZipFile, EOFError, KeyError, ValueError, TypeError, csv.Error) as error:
        raise FedQuadError(f"{path} is not as `fedquad embed` wrote it ({error})") from error
    fits = embeddings.shape[1] == model.network.spec.embedding
    if fits and made_by is None:
        fits = _reproduces(model, path, paths, embeddings)
    if not fits or made_by not in (None, model.embedding_id):
        raise FedQuadError(
            f"{path} holds the embeddings of another model: embed its images with this one"
        )
    return paths, embeddings


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray, str | None]:
    with np.load(path) as file:
        embeddings = np.ascontiguousarray(file["embeddings"], np.float32)
        made_by = str(file["model"]) if "model" in file else None
        return file["paths"].astype(str, copy=False), embeddings, made_by


def _read_csv(path: Path) -> tuple[np.ndarray, np.ndarray, None]:
    paths, embeddings = [], []
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        next(rows := csv.reader(file))
        for name, *numbers in rows:
            paths.append(name)
            embeddings.append(np.array(numbers, np.float32))
    return np.array(paths), np.array(embeddings), None


def _reproduces(model: "Model", file: Path, paths: np.ndarray, embeddings: np.ndarray) -> bool:
    """Whether the model gives these embeddings for most of a few images that are still there."""
    rows = {str(paths[row]): row for row in subsample(len(paths), CHECKED)}
    agree = []
    for names, found in model.embedded(pictures_named(rows, model.network.spec.channels)):
        stored = embeddings[[rows[name] for name in names]]
        gaps = np.linalg.norm(found.cpu().numpy() - stored, axis=1)
        agree += list(gaps <= TOLERANCE * np.linalg.norm(stored, axis=1))
    if not agree:
        log.warning("%s names no model, and its images aren't here to check it by", file)
    return 2 * sum(agree) >= len(agree)
