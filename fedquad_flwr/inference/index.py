"""Nearest neighbours by Euclidean distance, on Faiss."""

import faiss
import numpy as np

from fedquad_flwr.evaluation.geometry import subsample

WORTH_CODING = 2**25  # numbers in all; a core compares a query with this many in under 10 ms
CELLS = 64  # a point's code is relative to the nearest of so many centres, which makes it finer
SAMPLE = 8192  # points that the centres and the codes are fitted to
FEWEST_CANDIDATES = 400


class Index:
    """Over the float32 rows of `points`, which it doesn't copy.

    Unless it is `exact`, a large index scans a code of two bits for each number, and compares only
    the best candidates in full. That can miss a neighbour, but every distance is the true one.
    """

    def __init__(self, points: np.ndarray, exact: bool) -> None:
        self.points = points
        large = points.size > WORTH_CODING and len(points) > SAMPLE
        self.codes = _coded(points) if large and not exact else None

    def nearest(self, queries: np.ndarray, k: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each query, the rows of its `k` nearest points and their distances, nearest first."""
        if self.codes is None:  # some spare ones, since Faiss's distances are rounded
            _, found = faiss.knn(queries, self.points, min(2 * k + 10, len(self.points)))
        else:
            wanted = min(max(FEWEST_CANDIDATES, 10 * k), len(self.points))
            _, found = self.codes.search(queries, wanted)
        return [self._best(query, rows, k) for query, rows in zip(queries, found, strict=True)]

    def _best(self, query: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        rows = rows[rows >= 0]  # Faiss marks an empty place with -1
        distances = np.linalg.norm(self.points[rows] - query.astype(np.float64), axis=1)
        order = np.lexsort((rows, distances))[:k]
        return rows[order], distances[order]


def _coded(points: np.ndarray) -> faiss.Index:
    width = points.shape[1]
    parts = width if width % 2 else width // 2
    codes = faiss.index_factory(width, f"IVF{CELLS},PQ{parts}x4fsr")
    codes.train(points[subsample(len(points), SAMPLE)])
    codes.add(points)
    faiss.extract_index_ivf(codes).nprobe = CELLS  # every cell is scanned
    return codes
