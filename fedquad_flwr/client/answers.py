"""What one client computes from its training images. Each job pauses to let others run."""

import copy
from collections.abc import Callable, Generator, Iterator
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fedquad_flwr.client.encoding import RESIDUAL, encoded
from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.host import Host, stream_of
from fedquad_flwr.client.loop import train
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.client.unlabelled import Chosen, with_guesses, with_unlabelled
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.labels import label_sets
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.geometry import geometry, subsample
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.unlabelled import reads_labels
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import LOCAL, Replica
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.messages import BadReply, Task
from fedquad_flwr.queries.respond import Answer
from fedquad_flwr.queries.statistics import class_sums, feature_means, patch_means
from fedquad_flwr.tensors import Tensors, nest, under

GEOMETRY_IMAGES = 1000
POISON = -10  # what a client of `faults.poisoned` multiplies its update by


class Order(NamedTuple):
    """A task, with what its clients have in common on their device."""

    task: Task
    host: Host
    dataset: Dataset
    store: ImageStore
    weights: Tensors
    shared: Tensors
    states: Tensors  # named CLIENT/NAME, on the CPU
    threshold: Threshold


Work = Generator[None, None, Answer]


def training(order: Order, client: int, executor: Executor) -> Work:
    task, host, dataset = order.task, order.host, order.dataset
    kept = host.load_state(task, under(client, order.states))
    residual = kept.pop(RESIDUAL, None)
    labelled, unlabelled = rows_of(order, client)
    chosen = _to_train_on(order, executor.replica, labelled, unlabelled)
    visit = visit_of(order, client, executor, kept, *chosen)
    yield from train(visit)
    if task.details.get("geometry") and not host.at_site:
        visit.report("geometry", _geometry(executor.replica, dataset))
    # What a visit holds is overwritten by the executor's next.
    state = {k: t.clone() for k, t in visit.state.items()} if executor.recorder else visit.state
    # It weighs what it joined with, so its weight doesn't show what it has left out.
    answer = answer_of(visit, state)._replace(images=len(labelled) + len(unlabelled))
    if client in task.details.get("poisoned", ()):
        answer.values.update(nest("weights", _poisoned(visit)))
    if task.details.get("encoded"):
        answer = encoded(answer, task, visit.rng("transforms"), residual)
    return answer._replace(state=host.store_state(task, answer.state))


def rows_of(order: Order, client: int) -> tuple[np.ndarray, np.ndarray]:
    """The client's labelled images and its unlabelled ones, as rows of the store."""
    given = (order.task, order.dataset, client)
    return order.host.images_of(*given), order.host.unlabelled_of(*given)


def _to_train_on(
    order: Order, replica: Replica, labelled: np.ndarray, unlabelled: np.ndarray
) -> Chosen:
    store, terms = order.store, build_terms(order.task.cfg.method)
    if not reads_labels(terms):
        return with_unlabelled(store, labelled, unlabelled, terms)
    if order.threshold.to_train:
        classes = len(order.dataset.classes)
        labelled = labelled[order.threshold.trainable(store.labels[labelled], classes)]
    if not len(labelled) and not len(unlabelled):
        raise BadReply("all its classes are too rare to train on without cover from other sites")
    chosen = with_guesses(
        store, labelled, unlabelled, terms, replica, order.shared, order.task.cfg.rounds
    )
    if not len(chosen.rows):  # an unchanged model would hide no other site's update in a sum
        raise BadReply("it has no label to train on, true or guessed")
    return chosen


def visit_of(
    order: Order,
    client: int,
    executor: Executor,
    kept: Tensors,
    index: np.ndarray,
    labels: np.ndarray | None = None,
    guessed: int = 0,
) -> ClientVisit:
    """`kept` is the client's state from its last visit, and `index` has the images to train on.

    Their `labels`, of which the last may be `guessed`, take the place of the store's.
    """
    task, host, dataset, store, weights, shared, *_ = order
    return ClientVisit(
        task.cfg, executor.replica, store, index,
        stream_of(host, dataset, store.pixels[index[:1]], client),
        task.round, dict(weights), dict(shared), {k: store.upload(t) for k, t in kept.items()},
        recorder=executor.recorder, span=task.details.get("span", 1), given_labels=labels,
        guessed=guessed,
    )  # fmt: skip


def answer_of(visit: ClientVisit, state: Tensors) -> Answer:
    """The trained model, and what the method's terms have reported."""
    update = nest("reported", visit.reported) | nest("weights", visit.weights() | visit.sent)
    covered = None
    if visit.by_class:
        covered = partial(class_sums, visit.by_class, visit.labels, visit.classes)
    return Answer(update, covered, state, len(visit.index))


def statistics(order: Order, client: int, executor: Executor) -> Work:
    """For whitening or for the read-out."""
    index, unlabelled = rows_of(order, client)
    yield
    if order.task.kind == "read_out":
        executor.replica.load(order.weights)
        covered = feature_means_of(order, index, executor.replica.network)
    else:
        terms = build_terms(order.task.cfg.method)
        index, labels, _ = with_unlabelled(order.store, index, unlabelled, terms)
        batches = order.store.batches(index, order.task.cfg.local.batch_size)
        covered = partial(patch_means, executor.replica.network, batches, torch.from_numpy(labels))
    return Answer({}, covered, images=len(index))


def feature_means_of(
    order: Order, index: np.ndarray, network: Network
) -> Callable[[Threshold], Tensors]:
    """The read-out's statistics of these training images, once it is given a threshold."""
    return partial(feature_means, order.task.cfg.model.readout, network, *batches_of(order, index))


def batches_of(order: Order, index: np.ndarray) -> tuple[Iterator[torch.Tensor], torch.Tensor]:
    """The images in batches, and all their labels."""
    batches = order.store.batches(index, order.task.cfg.local.batch_size)
    return batches, torch.from_numpy(order.store.labels[index])


def centres(order: Order, client: int, executor: Executor) -> Work:
    """The sums of its embeddings by class."""
    index, images = order.host.images_of(order.task, order.dataset, client), order.dataset.train
    yield
    executor.replica.load(order.weights)
    network = copy.copy(executor.replica.network)
    network.bf16 = False  # images are compared with the centres in fp32
    rows = {"centres": embed(network, images.pixels, index).cpu()}
    sums = partial(class_sums, rows, torch.tensor(images.labels[index]), len(order.dataset.classes))
    return Answer({}, sums, images=len(index))


def local_layers(order: Order, client: int, executor: Executor) -> Work:
    """Once, after the last round."""
    images = len(order.host.images_of(order.task, order.dataset, client))
    yield
    return Answer(own_layers(order.task, order.host, client), images=images)


def own_layers(task: Task, host: Host, client: int) -> Tensors:
    """The client's local layers as it has trained them."""
    state = host.load_state(task, under(f"state/{client}", task.tensors))
    if not state.keys() >= set(LOCAL):
        raise BadReply("it has lost its local layers")
    return {kind: state[kind] for kind in LOCAL}


def _poisoned(visit: ClientVisit) -> Tensors:
    """The trained weights with their change times POISON, but no variance below 0: that is NaN."""
    bad, received = visit.weights() | visit.sent, visit.received
    for kind in ("parameters", "buffers"):
        bad[kind] = received[kind] + POISON * (bad[kind] - received[kind])
    for name, view in visit.replica.named(visit.replica.all_weights() | bad).items():
        if name.endswith("running_var"):
            view.clamp_(min=0)
    return bad


def _geometry(replica: Replica, dataset: Dataset) -> torch.Tensor:
    index = subsample(len(dataset.test), GEOMETRY_IMAGES)
    embeddings = embed(replica.network, dataset.test.pixels, index)
    classes = torch.tensor(label_sets(dataset.test.labels[index]), device=replica.device)
    found = geometry(embeddings, classes)
    return torch.tensor([value or 0.0 for value in astuple(found)])  # 0: fully collapsed
