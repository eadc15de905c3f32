"""DP-SGD: the gradient of each image or group by itself, clipped."""

from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.data.augment import augment, draw_moves
from fedquad_flwr.methods import Step
from fedquad_flwr.methods.build import build_terms, check_per_image
from fedquad_flwr.models.network import Network
from fedquad_flwr.objectives.quadruplets import Quadruplets
from fedquad_flwr.privacy.clipping import clipped, pieces

UNITS_AT_ONCE = 16  # for each piece of work


def gradient(units: Units) -> Tensor:
    """A group's is the mean of its images' gradients."""
    cfg, centres = units.cfg, units.centres()
    check_per_image(cfg.method, units.order.dataset.target)

    def work(executor: Executor, some: list[np.ndarray]) -> Tensor:
        replica, terms = executor.replica, build_terms(cfg.method)
        network, total = replica.network.train(), torch.zeros_like(replica.gradient)
        for rows in some:
            own = torch.zeros_like(total)
            for batch in np.array_split(rows, -(-len(rows) // cfg.local.batch_size)):
                step = _forward(units, network, batch, centres)
                replica.differentiate(reduce(add, (t.weight * t.loss(step) for t in terms)))  # type: ignore[arg-type]
                own.add_(replica.gradient, alpha=len(batch) / len(rows) / units.clip)
            total += clipped(own[None])
        return total

    each = [rows for piece in pieces(*units.chosen, 1) for rows in piece]
    starts = range(0, len(each), UNITS_AT_ONCE)
    return units.summed(work, [each[start : start + UNITS_AT_ONCE] for start in starts])


def _forward(units: Units, network: Network, rows: np.ndarray, centres: Tensor | None) -> Step:
    """It sees one unit's images and nothing else, so no loss can tie them to others."""
    pixels, labels, kind = units.pixels(rows), units.labels(rows), units.cfg.local.augment
    if kind == "none":
        embeddings = network(pixels)
    else:
        moves = draw_moves(len(rows), pixels.shape[1], kind == "flip_crop", np.random.default_rng())
        pixels = augment(pixels, torch.from_numpy(moves).to(pixels.device))
        embeddings = network.embed(network.features(network.prepare(pixels)))
    logits = torch.empty(0) if network.head is None else network.head(embeddings)
    partners = None if centres is None else against_centres(embeddings, labels, centres)
    positions = torch.arange(len(rows), device=labels.device)
    return Step(pixels, positions, labels, embeddings, logits, partners)  # type: ignore[arg-type]


def against_centres(embeddings: Tensor, labels: Tensor, centres: Tensor) -> Quadruplets:
    """The positive is the class's own centre, and the negatives are the two nearest others.

    The centres give only directions. Each is placed as far out as the anchor is, or at 1.
    """
    directions, anchors = normalize(centres), embeddings.detach()
    nearness = (anchors @ directions.T).scatter_(1, labels[:, None], -torch.inf)
    nearest = nearness.topk(2).indices.T  # with two classes the second is its own, and not valid
    radius = anchors.norm(dim=1, keepdim=True).clamp_min(1)
    partners = directions[torch.cat([labels[None], nearest])] * radius
    return Quadruplets(embeddings, partners, nearest != labels)
