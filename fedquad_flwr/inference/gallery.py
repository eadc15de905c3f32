"""Images that can be searched by their embeddings."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference.embedding_cache import cached_embeddings
from fedquad_flwr.inference.inputs import Inputs
from fedquad_flwr.inference.stored_embeddings import holds_embeddings, load_embeddings

if TYPE_CHECKING:
    from fedquad_flwr.inference.model import Model


class Match(NamedTuple):
    query: str
    rank: int  # 1 for the nearest
    path: str
    distance: float  # Euclidean, between the two embeddings


class Gallery:
    """`source` is images in any form that `predict` takes, or a file of `fedquad embed`.

    A large gallery gets an approximate index, unless it is `exact`.
    """

    def __init__(self, model: "Model", source: Inputs, exact: bool = False) -> None:
        from fedquad_flwr.inference.index import Index  # so that only a search imports Faiss

        self.model = model
        self.paths: list[str] | np.ndarray
        if not isinstance(source, str | os.PathLike):
            self.paths, self.embeddings = model.embed(source)
        elif holds_embeddings(Path(source)):
            self.paths, self.embeddings = load_embeddings(Path(source), model)
        else:
            self.paths, self.embeddings = cached_embeddings(model, Path(source))
        if not len(self.paths):
            raise FedQuadError("the gallery holds no images")
        self.index = Index(self.embeddings, exact)

    def search(self, queries: Inputs, k: int = 5) -> list[Match]:
        """The `k` nearest images to each query, which are images as `predict` takes them."""
        return list(self.matches(queries, k))

    def matches(self, queries: Inputs, k: int = 5) -> Iterator[Match]:
        """`search` as a stream. Unreadable queries are named in one error at its end."""
        if k < 1:
            raise FedQuadError(f"k must be 1 or more, not {k}")
        batches = self.model.embeddings(queries)
        return (each for names, z in batches for each in self._matches(names, z.cpu().numpy(), k))

    def _matches(self, names: list[str], embeddings: np.ndarray, k: int) -> Iterator[Match]:
        for name, (rows, distances) in zip(names, self.index.nearest(embeddings, k), strict=True):
            for rank, (row, distance) in enumerate(zip(rows, distances, strict=True), 1):
                yield Match(name, rank, str(self.paths[row]), float(distance))
