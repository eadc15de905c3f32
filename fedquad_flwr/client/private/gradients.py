"""DP-SGD: the gradient of each image or group by itself, clipped."""

from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.private.units import Units
from fedquad_flwr.data.augment import augment, draw_moves
from fedquad_flwr.methods import Step
from fedquad_flwr.methods.build import build_terms, check_per_image
from fedquad_flwr.models.network import Network
from fedquad_flwr.objectives.quadruplets import Quadruplets
from fedquad_flwr.privacy.clipping import clipped, pieces

CENTRES_SHARE = 0.1  # of a round's budget, where a term needs the class centres
UNITS_AT_ONCE = 16  # for each piece of work


def gradient(units: Units) -> Tensor:
    """The gradient, and after it the embeddings by class if the server has sent `centres`."""
    cfg, centres = units.cfg, units.order.shared.get("centres")
    check_per_image(cfg.method, units.order.dataset.target)

    def work(executor: Executor, some: list[np.ndarray]) -> Tensor:
        replica, terms, parts = executor.replica, build_terms(cfg.method), []
        for rows in some:
            total, by_class = torch.zeros_like(replica.gradient), []
            for batch in np.array_split(rows, -(-len(rows) // cfg.local.batch_size)):
                step = _forward(units, replica.network.train(), batch, centres)
                loss = reduce(add, (term.weight * term.loss(step) for term in terms))
                replica.differentiate(torch.as_tensor(loss))
                total.add_(replica.gradient, alpha=len(batch) / len(rows) / units.clip)
                if centres is not None:
                    members = one_hot(step.labels, units.classes).float()
                    by_class.append(members.T @ normalize(step.embeddings.detach()))
            part = clipped(total[None])
            if by_class:
                sums = CENTRES_SHARE**0.5 * clipped(torch.stack(by_class).sum(0).view(1, -1))
                part = torch.cat([(1 - CENTRES_SHARE) ** 0.5 * part, sums])
            parts.append(part)
        return reduce(Tensor.add_, parts)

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

    Only the centres' directions are released, so each is placed as far out as the anchor is.
    """
    directions, anchors = normalize(centres), embeddings.detach()
    nearness = (anchors @ directions.T).scatter_(1, labels[:, None], -torch.inf)
    nearest = nearness.topk(2).indices.T  # with two classes the second is its own, and not valid
    partners = directions[torch.cat([labels[None], nearest])] * anchors.norm(dim=1, keepdim=True)
    return Quadruplets(embeddings, partners, (nearest != labels) & centres.any())
