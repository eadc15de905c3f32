"""The local loop. Every method trains through it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from fedquad_flwr.client.optimizer import Optimizer
from fedquad_flwr.client.personal import personal_model
from fedquad_flwr.client.plan import Plan, PlannedBatch
from fedquad_flwr.client.randomness import Part, Randomness
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.config.schema import Config
from fedquad_flwr.config.stages import Stage, stages_of
from fedquad_flwr.methods import Step, Term
from fedquad_flwr.methods.build import build_terms, may_draw
from fedquad_flwr.methods.term import overrides
from fedquad_flwr.models.groups import trained_parameters
from fedquad_flwr.objectives.quadruplets import Quadruplets, gather_quadruplets
from fedquad_flwr.tensors import nest, under


def train(visit: ClientVisit, final: bool = False) -> Iterator[None]:
    """Train the visit's replica on the client's images, and report the mean loss.

    It pauses after each step, so that one thread can keep many clients going on a GPU.
    With `final`, it runs the stages that come after the last round, and no others.
    """
    for stage in stages_of(visit.cfg.method):
        if (stage.model == "final") == final:
            shared = stage.model == "shared"
            with nullcontext() if shared else personal_model(visit.replica, visit.state):
                yield from _train_stage(visit, stage)
    visit.state.update(visit.replica.local_weights(visit.replica.device))


def _train_stage(visit: ClientVisit, stage: Stage) -> Iterator[None]:
    cfg, replica = _settings_of(stage, visit.cfg), visit.replica
    parts: set[Part] = {*visit.drawing, "terms"} if may_draw(cfg.method) else visit.drawing
    during = Randomness(parts, visit.rng, replica.device).during
    with during("terms"):
        local, terms = cfg.local, build_terms(cfg.method)
    plan = Plan(cfg, visit.store, visit.index, visit.label_array, visit.guessed, terms, visit.rng)
    # Keep BatchNorm's running statistics equally fresh, however many passes a step makes.
    passes = plan.passes + sum(view.embedded for view in plan.views.values())
    replica.train(bn_momentum=1 - (1 - cfg.model.bn_momentum) ** (1 / passes))
    kept = f"optimizer of {stage.name}" if stage.name else "optimizer"
    optimizer = Optimizer(local, replica.parameters, under(kept, visit.state), visit.hold)
    total = visit.hold(replica.parameters.new_zeros(()))
    shared = replica.flat["parameters"]  # terms never see the local ones, which follow these
    shared_gradient = replica.gradient[: len(shared)]
    with during("terms"):
        modules = dict(replica.network.terms.items())
        for name, term in zip(cfg.method["terms"], terms, strict=True):
            if name in modules:
                term.module, term.module_name = modules[name], name  # type: ignore[misc]
            term.begin(visit)
    followers = [term for term in terms if overrides(term, "after_step")]
    rules = [term for term in terms if overrides(term, "gradient")]
    only = None
    if stage.only or stage.fixed:
        only = trained_parameters(replica.network, stage.only, stage.fixed)
        moving, start = visit.hold(replica.mask_of(only)), visit.hold(replica.parameters)
    replayable = all(term.replayable for term in terms)
    # A generator can't be seeded in a recording, and replayable terms promise not to draw.
    in_step: Any = nullcontext if replayable and visit.recorder else during

    def differentiate(packed: Tensor) -> Tensor:
        with in_step("forward"):
            step = _forward(visit, PlannedBatch.unpack(packed, plan.passes), plan)
        with in_step("terms"):
            loss = reduce(add, (_weighted(term, step) for term in terms))
        with in_step("backward"):
            replica.differentiate(loss, only)
        return loss.detach()

    def gradient_at(packed: Tensor, offset: Tensor) -> Tensor:
        with replica.shifted(offset):
            differentiate(packed)
        return replica.gradient.clone()

    def take_step(packed: Tensor) -> None:
        loss = differentiate(packed)
        for rule in rules:
            with in_step("terms"):
                found = rule.gradient(replica.gradient.clone(), partial(gradient_at, packed))
            replica.gradient.copy_(found)
        with in_step("terms"):
            for term in terms:
                term.correct(shared_gradient, shared)
        optimizer.step(replica.gradient)
        if only:  # weight decay has moved the others
            torch.where(moving, replica.parameters, start, out=replica.parameters)
        if followers:  # taking the generator again would move on the seeds of the others' draws
            with in_step("terms"):
                for term in followers:
                    term.after_step(shared)
        total.add_(loss, alpha=packed.shape[1])

    run = visit.replaying(take_step) if replayable else take_step
    done, anchors = 0, plan.anchors
    for packed in plan:
        optimizer.schedule((visit.round - 1 + done * visit.span // anchors) / max(visit.rounds, 1))
        run(packed)
        done += packed.shape[1]
        yield
    with during("terms"):
        for term in terms:
            term.end(visit)
    if local.keep_optimizer:
        visit.state.update(nest(kept, optimizer.state))
    if stage.model != "shared":
        return
    visit.report("loss", total / anchors)
    if plan.partners:
        visit.report("quadruplet_share", torch.tensor(plan.full_quadruplets / anchors))


def _settings_of(stage: Stage, cfg: Config) -> Config:
    if stage == Stage():
        return cfg
    terms = {name: cfg.method["terms"][name] for name in stage.terms or cfg.method["terms"]}
    schedule = "constant" if stage.model == "final" else cfg.local.schedule  # it has run out
    local = replace(cfg.local, epochs=stage.epochs or cfg.local.epochs, schedule=schedule)
    return replace(cfg, method=cfg.method | {"terms": terms}, local=local)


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
