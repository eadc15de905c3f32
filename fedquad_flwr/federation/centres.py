"""Class centres from the clients' sums. A class that no client released has a row of NaN.

They are the classifier of a model without a head. One with a head keeps them for `fedquad enrol`.
"""

import torch
from torch import Tensor

from fedquad_flwr.evaluation.threads import side_by_side
from fedquad_flwr.federation.population import Population
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.catalogue import CENTRES
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.statistics import class_means
from fedquad_flwr.tensors import Tensors, nest

MOST_NUMBERS = 2**22  # classes times the embedding's width; past it, a head goes without centres


def head_keeps_centres(spec: ModelSpec) -> bool:
    return spec.head and spec.target == "one" and len(spec.classes) * spec.embedding <= MOST_NUMBERS


def ask_for_centres(population: Population, model: Replica) -> tuple[Tensor, dict[str, int]]:
    """Of all the clients' training images, and the bytes that were sent.

    A sample would be quicker, but its sum could be subtracted from another over all the images.
    """
    spec, weights = model.network.spec, nest("weights", model.weights())
    images = population.labelled_images(population.with_images())
    exchange = Exchange(CENTRES, population, images, weights, spec=spec).run()
    none = torch.full((len(spec.classes), spec.embedding), torch.nan)
    return class_means(exchange.mean).get("centres", none), exchange.bytes


def read_out_centres(solved: Network, mean: Tensors) -> Tensor:
    """From the `feature_means` that the network was solved from, so that nothing more is sent."""
    means = mean["class_sums"] / mean["class_counts"]
    if not solved.spec.solved_embedding:
        return means
    # The layer is linear, so a mean's embedding is the embeddings' mean. One thread fixes its bits.
    return side_by_side(solved.embedding, [means.to(solved.mean.device)], means.device)[0].cpu()
