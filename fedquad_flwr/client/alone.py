"""A client trains a model by itself, and scores it beside the federated one. Only counts leave."""

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.answers import Order, Work, feature_means_of, visit_of
from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.loop import train
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.evaluation.classifiers import class_centres, classifier, predicted_labels
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.rebuilt import rebuilt
from fedquad_flwr.objectives.targets import target_of
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.respond import Answer
from fedquad_flwr.queries.statistics import solved_layers
from fedquad_flwr.queries.sums import check_finite
from fedquad_flwr.tensors import moved, under


def alone(order: Order, client: int, executor: Executor) -> Work:
    """Its classifier is made from all its classes, however small, since it goes nowhere."""
    task, test = order.task, order.dataset.test
    visit = visit_of(order, client, executor, {}, order.host.images_of(task, order.dataset, client))
    yield from train(visit)
    check_finite(executor.replica.weights())
    network, centres = executor.replica.network, None
    if (readout := task.cfg.model.readout) != "none":
        means = feature_means_of(order, visit.index, network)(Threshold(0))
        layers = solved_layers(moved(means, "cpu"), len(visit.index), network.spec, readout)
        network = rebuilt(network, layers, readout)
    elif not network.spec.head:
        centres = class_centres(visit.embeddings().cpu(), visit.labels.cpu(), visit.classes)
    right, own = rightly(network, centres, test), own_test_images(order, client)
    shared = rightly(*federated_model(order, network), test, own)
    counts = {"images": len(own), "alone": right[own].sum(), "federated": shared.sum()}
    counts["both"] = (right[own] & shared).sum()
    if not order.host.at_site:
        counts["alone_on_all"] = right.sum()
    return Answer({name: torch.as_tensor(n) for name, n in counts.items()}, images=len(visit.index))


def own_test_images(order: Order, client: int) -> np.ndarray:
    """Rows of the test images. A virtual client has some of its own only if it is a site."""
    test = order.dataset.test
    if order.host.at_site:
        return np.arange(len(test))
    return np.flatnonzero(test.sites == client if order.task.details["by_site"] else ())


def federated_model(order: Order, like: Network) -> tuple[Network, Tensor | None]:
    """The run's final network and its class centres, as the task brings them."""
    sent = order.task.tensors
    network = rebuilt(like, under("federated", sent), order.task.details["readout"])
    return network, sent.get("centres")


def rightly(
    network: Network, centres: Tensor | None, images: Images, rows: np.ndarray | None = None
) -> Tensor:
    """Whether the model gets each of the images right. It computes in fp32, as `predict` does."""
    labels = torch.tensor(images.labels if rows is None else images.labels[rows])
    bf16, network.bf16 = network.bf16, False
    try:
        embeddings = embed(network, images.pixels, rows)
    finally:
        network.bf16 = bf16
    predicted = predicted_labels(classifier(network, centres), embeddings, network.spec)
    return target_of(labels).right(predicted.cpu(), labels)
