"""What a client does for its method after the last round."""

from dataclasses import replace
from functools import partial

import torch

from fedquad_flwr.client.answers import Order, Work, batches_of, visit_of
from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.loop import train
from fedquad_flwr.client.personal import personal_weights
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.term import PERSONAL
from fedquad_flwr.models.replica import LOCAL
from fedquad_flwr.queries.messages import BadReply
from fedquad_flwr.queries.respond import Answer
from fedquad_flwr.queries.statistics import described_sums
from fedquad_flwr.tensors import Tensors, nest, under


def describe(order: Order, client: int, executor: Executor) -> Work:
    """The sums by class of the rows that the terms' `describe` gives."""
    index = order.host.images_of(order.task, order.dataset, client)
    yield
    executor.replica.load(order.weights)
    terms = build_terms(order.task.cfg.method)

    def rows(embeddings: torch.Tensor) -> Tensors:
        return {name: each for term in terms for name, each in term.describe(embeddings).items()}

    sums = partial(described_sums, rows, executor.replica.network, *batches_of(order, index))
    return Answer({}, sums, images=len(index))


def personal(order: Order, client: int, executor: Executor) -> Work:
    """Its personal model, after any `final` stages, as a state that only a simulation sends."""
    task, sent = order.task, under(client, order.states)
    kept = order.host.load_state(task, sent)
    if executor.replica.untrained_local and not kept.keys() >= set(LOCAL):
        raise BadReply("it has lost its local layers")
    if sent and not kept:
        raise BadReply("it has lost its personal model")
    index = order.host.images_of(task, order.dataset, client)
    after_the_last = order._replace(task=replace(task, round=task.cfg.rounds + 1))
    visit = visit_of(after_the_last, client, executor, kept, index)
    yield from train(visit, final=True)
    weights = personal_weights(order.weights, visit.state)
    return Answer({}, state=nest(PERSONAL, weights), images=len(index))
