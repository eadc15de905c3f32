"""Which images are copies of each other: the same pixels, or a picture saved again or resized."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from fedquad_flwr.data.pixel_file import PixelFile

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # what lossy formats keep best
GRID = 4  # a sketch is the mean brightness of GRID x GRID blocks
SKETCH_ERROR = 4  # grey levels by which a copy's blocks, and its mean colour, may differ
PIXEL_ERROR = 0.2  # the same for its pixels, as a share of the picture's own deviation
CANDIDATES = 4  # the nearest sketches that are compared pixel by pixel
LOOK_ALIKE = 12  # the neighbour that shows how alike different pictures are in this data
NEARER = 3  # a copy is this many times nearer than that one


def find_copies(pixels: PixelFile, stored: np.ndarray) -> np.ndarray:
    """For each image, the first row that holds its picture. `stored` is of `decode.STORED`."""
    hashes = np.empty(len(stored), np.int64)
    for rows, batch in pixels.batches(len(stored)):
        hashes[rows] = [hash(image.tobytes()) for image in batch]
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    same = first[which]
    # Lossless images of one size and depth that differ at all are different pictures. So those
    # share a kind, each lossy image is its own kind, and only different kinds are compared.
    kinds = np.where(
        stored["lossy"], -1 - np.arange(len(same)), 2 * stored["area"] + stored["deep"]
    )
    if len(first) < 2 or (kinds == kinds[0]).all():
        return same
    ones, others = _saved_again(pixels, np.sort(first), kinds, stored["area"]).T
    return connected(ones, others, len(same))[same]


def connected(ones: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` items, the lowest that a chain of the given pairs ties it to."""
    if (ones == others).all():
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(ones), bool), (ones, others)), (count, count))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]


def _saved_again(
    pixels: PixelFile, rows: np.ndarray, kinds: np.ndarray, areas: np.ndarray
) -> np.ndarray:
    """The pairs among `rows` that differ only as saving or resizing makes them."""
    from scipy.spatial import KDTree

    sketches = np.concatenate([_sketches(batch) for _, batch in pixels.batches(len(kinds))])[rows]
    tree = KDTree(sketches)
    # A copy is far nearer than any other picture, so a rough search (`eps`) finds it.
    reach = SKETCH_ERROR * GRID
    gaps, near = tree.query(sketches, CANDIDATES + 1, eps=3, distance_upper_bound=4 * reach)
    possible = (gaps <= reach) & (kinds[rows.take(near, mode="clip")] != kinds[rows, None])
    look_alike = np.zeros(len(rows), np.int64)
    if (some := possible.any(1)).any() and len(rows) > 2:
        usual, found = tree.query(sketches[some], [min(LOOK_ALIKE + 1, len(rows))], eps=2)
        look_alike[some] = found[:, 0]
        possible[some] &= gaps[some] <= usual / 2  # the NEARER test below, roughly, on sketches

    @lru_cache(2)
    def picture(i: int, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Its brightness at that size, and its mean colour."""
        image = pixels.read(rows[i])[0].astype(np.float32)
        small = Image.fromarray(_brightness(image)).resize((side, side), Image.Resampling.BILINEAR)
        return np.asarray(small), image.mean(0).mean(0)

    def distance(i: int, j: int, side: int) -> float:
        (one, colour), (other, its_colour) = picture(i, side), picture(j, side)
        alike = np.abs(colour - its_colour).max() <= SKETCH_ERROR
        return float(np.linalg.norm(one - other)) / side if alike else np.inf

    pairs = []
    for i in np.flatnonzero(possible.any(1)).tolist():
        others, side = near[i, possible[i]], pixels.shape[0]
        if np.ptp(sizes := areas[rows[[i, *others]]]):  # resizing changes the finest detail
            side = min(side, max(2 * GRID, math.isqrt(sizes.min()) // 2))
        limit = PIXEL_ERROR * picture(i, side)[0].std()
        close = {j: apart for j in others if (apart := distance(i, j, side)) <= limit}
        if close and len(rows) > 2:
            limit = distance(i, look_alike[i], side) / NEARER
        pairs += [(rows[i], rows[j]) for j, apart in close.items() if apart <= limit]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _sketches(pixels: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        bands = np.array_split(pixels, GRID, axis)
        pixels = np.stack([each.mean(axis, np.float32) for each in bands], axis)
    return _brightness(pixels).reshape(len(pixels), -1)


def _brightness(pixels: np.ndarray) -> np.ndarray:
    return pixels @ LUMA if pixels.shape[-1] == 3 else pixels.mean(-1)
