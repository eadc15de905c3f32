"""Classifiers on embeddings: the head, class centres, kNN and the linear probe."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from fedquad_flwr.evaluation.enrolled import Nearness, with_enrolled
from fedquad_flwr.evaluation.probe import fit_probe
from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.evaluation.threads import side_by_side, single_threaded_ops
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.objectives.targets import TARGETS

NEIGHBOURS = 10
DISTANCES = 2**22  # held at once by each thread
BLOCK = 64

Classifier = Callable[[Tensor], Tensor]  # embeddings to logits


def classifier(network: Network, centres: Tensor | None) -> Classifier:
    """The model's own: the head, or else nearness to the class centres. It isn't calibrated."""
    spec = network.spec
    if network.head is not None and not spec.enrolled:
        return network.head
    assert centres is not None
    centres = centres.to(network.mean.device)
    trained: Classifier = network.head or partial(centre_logits, centres=centres)
    if not spec.enrolled:
        return trained
    nearness = Nearness(centres, spec.trained_classes)
    return lambda z: with_enrolled(trained(z), nearness(z), spec)


def headless_labels(
    wanted: Collection[str], train: Tensor, labels: Tensor, queries: Tensor, classes: int
) -> dict[str, Tensor]:
    """The queries' labels by `knn` and by `probe`, those that are wanted."""
    found = {}
    if "knn" in wanted:
        found["knn"] = knn(train, labels, queries)
    if "probe" in wanted:
        found["probe"] = probe(train, labels, queries, classes)
    return found


def in_pieces(
    work: Callable[[Tensor], Tensor], rows: Tensor, columns: int, doing: str = "classifying"
) -> Tensor:
    """`work(rows)`, for work that makes `columns` numbers of each row on its way, as logits do."""
    pieces = rows.split(max(DISTANCES // columns, 64))
    return torch.cat(side_by_side(work, pieces, rows.device, doing))


def top_class(logits: Classifier, queries: Tensor, classes: int) -> Tensor:
    """`logits(queries).argmax(1)`, without holding all the logits."""
    return in_pieces(lambda piece: logits(piece).argmax(1), queries, classes)


def predicted_labels(logits: Classifier, queries: Tensor, spec: ModelSpec) -> Tensor:
    """Each query's class or, for a model of several labels, its row of 0 and 1."""
    predict = TARGETS[spec.target].predict
    return in_pieces(lambda piece: predict(logits(piece)), queries, len(spec.classes))


@single_threaded_ops()
def knn(train: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """The vote of the nearest training embeddings. A tie goes to the class of the nearest."""
    k = min(NEIGHBOURS, len(train))
    centre = train.mean(0)  # so that the squares below don't drown the differences
    spare = -len(train) % BLOCK
    points = torch.nn.functional.pad(train - centre, (0, 0, 0, spare))
    offset = -points.square().sum(1) / 2
    offset[len(train) :] = -torch.inf

    def vote(chunk: Tensor) -> Tensor:
        nearness = linear(chunk - centre, points, offset)  # -|q - p|² / 2, plus a constant a row
        votes = labels[_largest(nearness, k)]
        support = (votes[:, :, None] == votes[:, None, :]).sum(2)
        return votes.gather(1, support.argmax(1, keepdim=True))[:, 0]

    return in_pieces(vote, queries, len(points), "kNN")


def _largest(values: Tensor, k: int) -> Tensor:
    """`values.topk(k).indices`, faster: they lie in the k blocks with the largest maxima."""
    blocks = values.view(len(values), -1, BLOCK)
    best = blocks.amax(2).topk(min(k, blocks.shape[1])).indices
    columns = (best[:, :, None] * BLOCK + torch.arange(BLOCK, device=values.device)).flatten(1)
    return columns.gather(1, values.gather(1, columns).topk(k).indices)


def probe(train: Tensor, labels: Tensor, queries: Tensor, classes: int) -> Tensor:
    """The labels that logistic regression on the standardised training embeddings gives."""
    return top_class(fit_probe(train, labels, classes), queries, classes)


def class_centres(embeddings: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each class's mean embedding; a row of NaN for a class with none."""
    sums = embeddings.new_zeros(classes, embeddings.shape[1], dtype=torch.float64)
    sums.index_add_(0, labels, embeddings.double())
    return (sums / labels.bincount(minlength=classes)[:, None]).float()


def centre_logits(embeddings: Tensor, centres: Tensor) -> Tensor:
    """Minus the squared distance to each centre; minus infinity for a class with none."""
    squares = torch.cdist(embeddings.double(), centres.nan_to_num().double()).square()
    return -squares.float().masked_fill(centres.isnan().any(1), torch.inf)
