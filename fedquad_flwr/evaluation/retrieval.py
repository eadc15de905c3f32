"""Recall@1 and MAP@R: are an image's nearest neighbours of its own class?"""

import copy

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Images
from fedquad_flwr.evaluation.classifiers import DISTANCES
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import subsample
from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.evaluation.threads import single_threaded_ops, summed
from fedquad_flwr.models.network import Network

MOST_QUERIES = 10_000  # past this a fixed sample asks, so that the time is linear in the images
FEWEST_ROWS = 16  # a product with fewer queries would spend its time reading the gallery

Retrieval = dict[str, float | None]


@torch.no_grad()
@single_threaded_ops()
def retrieval(embeddings: Tensor, labels: Tensor) -> Retrieval:
    """`recall_at_1` and `map_at_r` in percent, with each image as a query among all the others.

    Distances are Euclidean. An image that is alone in its class is no query, and without any
    query both scores are None. Of equally near images, those of other classes come first.
    """
    points, labels = embeddings.cpu(), labels.cpu()
    relevant = labels.bincount()[labels] - 1  # R: the other images of each image's class
    queries = relevant.nonzero()[:, 0]
    if not len(queries):
        return {"recall_at_1": None, "map_at_r": None}
    queries = queries[subsample(len(queries), MOST_QUERIES)]
    points = points - points.mean(0)  # so that the squares below don't drown the differences
    lengths = points.square().sum(1)

    def totals(rows: Tensor) -> tuple[Tensor, Tensor]:
        squares = linear(-2 * points[rows], points, lengths).add_(lengths[rows, None]).abs_()
        squares[torch.arange(len(rows)), rows] = torch.inf  # a query doesn't find itself
        same = labels[rows].numpy()[:, None] == labels.numpy()
        hits = _nearest_first(squares.numpy(), same, int(relevant[rows].max()))
        ranks = torch.arange(1, hits.shape[1] + 1)
        hits *= ranks <= relevant[rows, None]
        precisions = hits.cumsum(1).div_(ranks).mul_(hits).sum(1)
        return hits[:, 0].sum(), (precisions.double() / relevant[rows]).sum()

    pieces = queries.split(max(DISTANCES // len(points), FEWEST_ROWS))
    first, average = summed(totals, pieces, points.device, "retrieval")
    return {
        "recall_at_1": 100 * float(first) / len(queries),
        "map_at_r": 100 * float(average) / len(queries),
    }


def retrieval_among(network: Network, images: Images) -> Retrieval:
    """The scores of these images, embedded in fp32 as `fedquad embed` does."""
    exact = copy.copy(network)
    exact.bf16 = False
    return retrieval(embed(exact, images.pixels), torch.tensor(images.labels))


def _nearest_first(squares: np.ndarray, same: np.ndarray, count: int) -> Tensor:
    """`same` at the `count` smallest of each row of `squares`, in their order, as 0 and 1.

    Floats that aren't negative sort as their bits do. So `same` goes into the last bit, and plain
    integers are sorted, which is many times faster than finding their order. It spoils `squares`.
    """
    keys = squares.view(np.int32)
    keys &= ~1
    keys |= same
    keys.partition(count - 1)
    return torch.from_numpy(np.sort(keys[:, :count]) & 1).float()
