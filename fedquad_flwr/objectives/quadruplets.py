"""Quadruplets of embeddings, drawn or mined within a batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.objectives.sampling import PartnerSampler


class Quadruplets(NamedTuple):
    """A row for each anchor. Shapes are fixed, and a mask says which rows count."""

    anchor: Tensor  # (N, width)
    partners: Tensor  # (3, N, width): the positive and the two negatives
    valid: Tensor  # (2, N): has a positive and a first negative; has a second negative too


def sample_quadruplets(
    embeddings: Tensor,
    labels: Tensor,
    rng: np.random.Generator | None = None,
    mining: str = "random",
) -> Quadruplets:
    """Make each row an anchor and find its partners among the others.

    Without `rng`, the draw follows `torch.manual_seed`.
    """
    rng = rng or np.random.default_rng(int(torch.randint(2**62, ())))
    partners = PartnerSampler(labels.cpu().numpy()).draw(np.arange(len(labels)), rng)
    index, valid = (torch.from_numpy(each).to(embeddings.device) for each in partners)
    return gather_quadruplets(embeddings, labels, index, valid, mining)


def gather_quadruplets(
    embeddings: Tensor, labels: Tensor, index: Tensor, valid: Tensor, mining: str
) -> Quadruplets:
    """The quadruplets that were drawn. Mining keeps the classes and picks the images."""
    if mining != "random":
        index = _mine(embeddings.detach(), labels, index, mining)
    if embeddings.is_cuda:  # where index_select's gradient adds in any order
        partners = torch.nn.functional.embedding(index, embeddings)
    else:
        partners = embeddings.index_select(0, index.flatten()).view(3, len(labels), -1)
    return Quadruplets(embeddings, partners, valid)


def _mine(embeddings: Tensor, labels: Tensor, index: Tensor, mining: str) -> Tensor:
    """hard: the nearest of the class. semihard: the nearest that is farther than the positive,
    or the farthest if none is."""
    distances = torch.cdist(embeddings, embeddings, compute_mode="donot_use_mm_for_euclid_dist")
    candidates = labels[index[1:], None] == labels
    if mining == "semihard":
        beyond = candidates & (distances > distances.gather(1, index[0, :, None]))
        cost = torch.where(beyond.any(2, keepdim=True), distances, -distances)
        candidates = torch.where(beyond.any(2, keepdim=True), beyond, candidates)
    elif mining == "hard":
        cost = distances
    else:
        raise ValueError(f"mining is random, semihard or hard, not {mining!r}")
    return torch.cat([index[:1], torch.where(candidates, cost, torch.inf).argmin(2)])
