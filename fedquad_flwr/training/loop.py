"""The local loop. Every method trains through it."""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import nn

from fedquad_flwr.methods import Step, Term
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.objectives.quadruplets import Quadruplets, gather_quadruplets
from fedquad_flwr.objectives.sampling import Pool, epoch_batches
from fedquad_flwr.tensors import nest, under
from fedquad_flwr.training.optimizer import Optimizer
from fedquad_flwr.training.visit import ClientVisit


def train(visit: ClientVisit) -> None:
    """Train the visit's replica on the client's images, and report the mean loss."""
    local, replica = visit.cfg.local, visit.replica
    terms = build_terms(visit.cfg.method)
    partners = max(term.partners for term in terms)
    optimizer = Optimizer(local, replica.parameters, under("optimizer", visit.state))
    # decay: constant for the first half of the rounds, then linearly toward zero.
    left = 1 - (visit.round - 1) / max(visit.rounds, 1)
    lr = local.lr * (min(1, 2 * left) if local.schedule == "decay" else 1)
    for term in terms:
        term.begin(visit)
    losses, sizes, full_quadruplets = [], [], []  # added up once: each small operation counts
    for step in _steps(visit, partners):
        loss = reduce(add, (_weighted(term, step) for term in terms))
        replica.differentiate(loss)
        for term in terms:
            term.correct(replica.gradient, replica.parameters)
        optimizer.step(replica.gradient, lr)
        losses.append(loss.detach())
        sizes.append(step.labels.shape[0])
        if partners:
            full_quadruplets.append(step.quadruplets.valid)
    for term in terms:
        term.end(visit)
    if local.keep_optimizer:
        visit.state.update(nest("optimizer", optimizer.state))
    visit.report("loss", torch.stack(losses).cpu() @ torch.tensor(sizes).div(sum(sizes)))
    if partners:
        visit.report("quadruplet_share", torch.cat(full_quadruplets, 1)[1].float().mean())


def _weighted(term: Term, step: Step) -> Any:
    return term.loss(step) if term.weight == 1 else term.weight * term.loss(step)


def _steps(visit: ClientVisit, partners: int) -> Iterator[Step]:
    """The forward passes of every batch of every epoch."""
    local, method, network = visit.cfg.local, visit.cfg.method, visit.replica.network
    offline = partners > 0 and method["sampler"] == "offline"
    _set_momentum(network.train(), visit.cfg.model.bn_momentum, 1 + partners * offline)
    # Batches have a stream of their own, so that every method sees the same ones.
    batch_rng, partner_rng = visit.rng("batches"), visit.rng("partners")
    everything, upload = Pool(visit.host_labels), visit.store.upload
    pairs = local.batching == "pairs"
    for _ in range(local.epochs):
        for batch in epoch_batches(visit.host_labels, local.batch_size, pairs, batch_rng):
            pixels, z = visit.forward(batch)
            positions, labels = upload(batch), upload(visit.host_labels[batch])
            quadruplets: Any = None
            if offline:
                index, valid = everything.draw(batch, partner_rng)
                passes = [visit.forward(role)[1] for role in index[:partners]]
                quadruplets = Quadruplets(z, torch.stack(passes), upload(valid))
            elif partners:
                whole = len(batch) == len(visit.index)
                pool = everything if whole else Pool(visit.host_labels[batch])
                index, valid = pool.draw(np.arange(len(batch)), partner_rng)
                mining = method["mining"]
                quadruplets = gather_quadruplets(z, labels, upload(index), upload(valid), mining)
            logits = torch.empty(0) if network.head is None else network.head(z)
            yield Step(pixels, positions, labels, z, logits, quadruplets)


def _set_momentum(network: nn.Module, per_step: float, passes: int) -> None:
    """Keep BatchNorm's running statistics equally fresh, however many passes a step makes."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1 - (1 - per_step) ** (1 / passes)
