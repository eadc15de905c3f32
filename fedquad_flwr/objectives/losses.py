"""Metric and contrastive losses, each a mean over the batch."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, relu, softplus

from fedquad_flwr.objectives.quadruplets import Quadruplets

FAR_BELOW = -1e9  # vanishes under exp, and unlike -inf leaves no NaN in a gradient


def distance(a: Tensor, b: Tensor, squared: bool = False) -> Tensor:
    """Euclidean, row by row. Its gradient between equal rows is zero."""
    return (a - b).square().sum(-1) if squared else torch.linalg.vector_norm(a - b, dim=-1)


def fedquad_loss(q: Quadruplets, m1: float = 1.0, m2: float = 0.5, squared: bool = False) -> Tensor:
    """Hold each anchor's positive nearer than two negatives, by a margin each."""
    near, far = distance(q.partners, q.anchor, squared).split([1, 2])
    margins = torch.linspace(m1, m2, 2, dtype=far.dtype, device=far.device)[:, None]
    hinges = relu(near - far + margins)
    return (hinges * q.valid).sum() / len(q.anchor)


def triplet_loss(q: Quadruplets, margin: float, squared: bool) -> Tensor:
    """Hold each anchor's positive nearer than its first negative."""
    near, far = distance(q.partners[:2], q.anchor, squared)
    return (relu(near - far + margin) * q.valid[0]).mean()


def quadruplet_loss(q: Quadruplets, m1: float, m2: float, squared: bool) -> Tensor:
    """Chen et al.: a triplet, and the positive pair nearer than the two negatives are."""
    positive, negative1, negative2 = q.partners
    gap = distance(q.anchor, positive, squared) - distance(negative1, negative2, squared)
    return triplet_loss(q, m1, squared) + (relu(gap + m2) * q.valid[1]).mean()


def supcon_loss(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Khosla et al.: each image's class-mates should be the likeliest of the other images."""
    similarity, mates, itself = _pairs(embeddings, labels)
    log_chance = (similarity / temperature).masked_fill(itself, FAR_BELOW).log_softmax(1)
    return -((log_chance * mates).sum(1) / mates.sum(1).clamp_min(1)).mean()


def relaxation_penalty(
    embeddings: Tensor, labels: Tensor, temperature: float, threshold: float
) -> Tensor:
    """FedRCL: log(1 + the sum of exp((s - 1) / temperature)), over class-mates past threshold."""
    similarity, mates, itself = _pairs(embeddings, labels)
    excess = ((similarity - 1) / temperature).masked_fill(itself, 0)
    counted = itself | (mates & (similarity > threshold))
    return excess.masked_fill(~counted, FAR_BELOW).logsumexp(1).mean()


def model_contrast(embeddings: Tensor, toward: Tensor, away: Tensor, temperature: float) -> Tensor:
    """MOON: a two-way contrast between two frozen models' embeddings of the same images."""
    gap = cosine_similarity(embeddings, away) - cosine_similarity(embeddings, toward)
    return softplus(gap / temperature).mean()


def prototype_contrast(
    embeddings: Tensor, labels: Tensor, prototypes: Tensor, temperature: float
) -> Tensor:
    """FedProc: each image's own prototype should be the likeliest. A row of zeros is unknown."""
    known = prototypes.any(1)
    logits = normalize(embeddings) @ normalize(prototypes).T / temperature
    log_chance = logits.masked_fill(~known, FAR_BELOW).log_softmax(1)
    return -(log_chance.gather(1, labels[:, None])[:, 0] * known[labels]).mean()


def _pairs(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cosine similarities, the mask of other images of the same class, and the diagonal."""
    unit = normalize(embeddings)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    return unit @ unit.T, (labels[:, None] == labels) & ~itself, itself
