"""Classifying with classes that were enrolled from a few images, and never trained.

An enrolled class has only a centre. It wins if that centre is the nearest of all, and otherwise
the trained classifier decides as it did before.
"""

import torch
from torch import Tensor

from fedquad_flwr.models.spec import ModelSpec


def with_enrolled(logits: Tensor, embeddings: Tensor, centres: Tensor, spec: ModelSpec) -> Tensor:
    """`logits` with the enrolled classes' columns filled in. It can be exported to ONNX."""
    trained = spec.trained_classes
    logits, near = logits[:, :trained], nearness(embeddings, centres, trained)
    lead = near[:, trained:] - near[:, :trained].amax(1, keepdim=True)
    return torch.cat([logits, logits.amax(1, keepdim=True) + spec.enrolled_scale * lead], 1)


def nearness(embeddings: Tensor, centres: Tensor, trained: int) -> Tensor:
    """Minus the squared distance to each centre, plus a constant for each embedding."""
    absent = centres[:, 0].isnan()
    centres = centres.masked_fill(absent[:, None], 0)
    return (2 * embeddings @ centres.T - centres.square().sum(1)).masked_fill(absent, -torch.inf)
