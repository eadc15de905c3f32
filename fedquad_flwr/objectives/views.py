"""Losses that need no labels: each image should be told from the others by a second view of it."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedquad_flwr.objectives.losses import FAR_BELOW, supcon_loss


def simclr_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """NT-Xent, which is SupCon where each image is a class of its two views."""
    images = torch.arange(len(first), device=first.device)
    return supcon_loss(torch.cat([first, second]), images.repeat(2), temperature)


def moco_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Each query should pick its own key among the batch's and the queue's.

    Keys have length 1. A row of zeros in the queue is empty.
    """
    candidates = torch.cat([keys, queue])
    logits = normalize(queries) @ candidates.T / temperature
    own = torch.arange(len(queries), device=queries.device)
    return cross_entropy(logits.masked_fill(~candidates.any(1), FAR_BELOW), own)
