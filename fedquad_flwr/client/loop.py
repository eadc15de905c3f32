"""The local loop. Every method trains through it."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from fedquad_flwr.client.optimizer import Optimizer
from fedquad_flwr.client.plan import Plan, PlannedBatch
from fedquad_flwr.client.randomness import Part, Randomness
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.methods import Step, Term
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.objectives.quadruplets import Quadruplets, gather_quadruplets
from fedquad_flwr.tensors import nest, under


def train(visit: ClientVisit) -> Iterator[None]:
    """Train the visit's replica on the client's images, and report the mean loss.

    It pauses after each step, so that one thread can keep many clients going on a GPU.
    """
    cfg, replica = visit.cfg, visit.replica
    # The user's own terms are named with their module, and may use PyTorch's generator.
    own_terms = any("." in term["type"] for term in cfg.method["terms"].values())
    parts: set[Part] = {*visit.drawing, "terms"} if own_terms else visit.drawing
    during = Randomness(parts, visit.rng, replica.device).during
    with during("terms"):
        local, terms = cfg.local, build_terms(cfg.method)
    plan = Plan(cfg, visit.store, visit.index, terms, visit.rng)
    # Keep BatchNorm's running statistics equally fresh, however many passes a step makes.
    passes = plan.passes + sum(view.embedded for view in plan.views.values())
    replica.train(bn_momentum=1 - (1 - cfg.model.bn_momentum) ** (1 / passes))
    optimizer = Optimizer(local, replica.parameters, under("optimizer", visit.state), visit.hold)
    total = visit.hold(replica.parameters.new_zeros(()))
    shared = replica.flat["parameters"]  # terms never see the local ones, which follow these
    shared_gradient = replica.gradient[: len(shared)]
    with during("terms"):
        modules = dict(replica.network.terms.items())
        for name, term in zip(cfg.method["terms"], terms, strict=True):
            if name in modules:
                term.module = modules[name]  # type: ignore[misc]
            term.begin(visit)
    followers = [term for term in terms if type(term).after_step is not Term.after_step]
    replayable = all(term.replayable for term in terms)
    # A generator can't be seeded in a recording, and replayable terms promise not to draw.
    in_step: Any = nullcontext if replayable and visit.recorder else during

    def take_step(packed: Tensor) -> None:
        with in_step("forward"):
            step = _forward(visit, PlannedBatch.unpack(packed, plan.passes), plan)
        with in_step("terms"):
            loss = reduce(add, (_weighted(term, step) for term in terms))
        with in_step("backward"):
            replica.differentiate(loss)
        with in_step("terms"):
            for term in terms:
                term.correct(shared_gradient, shared)
        optimizer.step(replica.gradient)
        if followers:  # taking the generator again would move on the seeds of the others' draws
            with in_step("terms"):
                for term in followers:
                    term.after_step(shared)
        total.add_(loss.detach(), alpha=len(step.labels))

    run = visit.replaying(take_step) if replayable else take_step
    done, anchors = 0, local.epochs * len(visit.index)
    for packed in plan:
        optimizer.schedule((visit.round - 1 + done * visit.span // anchors) / max(visit.rounds, 1))
        run(packed)
        done += packed.shape[1]
        yield
    with during("terms"):
        for term in terms:
            term.end(visit)
    visit.state.update(replica.local_weights(replica.device))
    if local.keep_optimizer:
        visit.state.update(nest("optimizer", optimizer.state))
    visit.report("loss", total / anchors)
    if plan.partners:
        visit.report("quadruplet_share", torch.tensor(plan.full_quadruplets / anchors))


def _weighted(term: Term, step: Step) -> Any:
    return term.loss(step) if term.weight == 1 else term.weight * term.loss(step)


def _forward(visit: ClientVisit, batch: PlannedBatch, plan: Plan) -> Step:
    upload, head = visit.store.upload, visit.replica.network.head
    (pixels, z), *others = (visit.forward(batch, number) for number in range(len(batch.images)))
    labels, quadruplets = upload(batch.labels), None
    if others:
        roles = torch.stack([embeddings for _, embeddings in others])
        quadruplets = Quadruplets(z, roles, upload(batch.valid).bool())
    elif plan.partners:
        drawn, valid = upload(batch.partners), upload(batch.valid).bool()
        quadruplets = gather_quadruplets(z, labels, drawn, valid, visit.cfg.method["mining"])
    logits = torch.empty(0) if head is None else head(z)
    positions = upload(batch.positions[0])
    targets = labels if visit.label_matrix is None else visit.label_matrix[positions]
    views = {
        name: visit.view(batch.images[0], view, batch.draws[number])
        for number, (name, view) in enumerate(plan.views.items(), plan.passes)
    }
    return Step(pixels, positions, labels, z, logits, quadruplets, targets, views)  # type: ignore[arg-type]
