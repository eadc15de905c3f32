"""A site solves a head of its own on the federated embedding, and keeps it if it does better."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.alone import rightly
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.splits.calibration_images import Holder, size_of
from fedquad_flwr.evaluation import calibration
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.rebuilt import rebuilt
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.statistics import feature_means, solved_layers
from fedquad_flwr.tensors import Tensors, moved

BATCH = 32


class OwnHead(NamedTuple):
    counts: Tensors  # the fields of the query `own_head`
    layers: Tensors | None = None  # the head, if it is kept
    spec: ModelSpec | None = None  # with the kept head's calibration

    def on(self, federated: Network, centres: Tensor | None) -> tuple[Network, Tensor | None]:
        """The site's own model, and the federated class centres if they still fit its embedding."""
        assert self.layers and self.spec
        network = rebuilt(federated, self.layers, self.spec.readout)
        network.spec = self.spec
        return network, None if self.spec.solved_embedding else centres


def choose_head(
    federated: Network,
    centres: Tensor | None,
    holder: Holder,
    held_out: np.ndarray,
    test_rows: np.ndarray,
    calibrate: bool,
) -> OwnHead:
    """`held_out` masks the training images that validate. `test_rows` play no part in the choice.

    The head is made from all the site's classes, however small, since it stays at the site.
    """
    dataset, validation = holder.dataset, holder.validation(held_out)
    rows = holder.rows[~held_out[holder.rows]]
    labels = dataset.train.labels[rows]
    counts = dict.fromkeys(("validation_images", "own", "federated"), torch.tensor(0))
    if not size_of(validation) or (labels == labels[:1]).all():  # one class needs no head
        return OwnHead(counts)
    layers = _solved(federated, dataset.train, rows)
    own = rebuilt(federated, layers, federated.spec.readout)
    counts["validation_images"] = torch.tensor(size_of(validation))
    for name, model in {"own": (own, None), "federated": (federated, centres)}.items():
        counts[name] = torch.cat([rightly(*model, *part) for part in validation]).sum()
    if counts["own"] <= counts["federated"]:
        return OwnHead(counts)
    counts["right"] = rightly(own, None, dataset.test, test_rows).sum()
    found = calibration.fit(calibration.confidence_sums(own, None, validation * calibrate))
    return OwnHead(counts, layers, calibration.with_calibration(own.spec, found))


def _solved(network: Network, images: Images, rows: np.ndarray) -> Tensors:
    """An embedding that was itself solved is a part of the classifier, and is solved anew."""
    readout = network.spec.readout if network.spec.solved_embedding else "head"
    parts = (rows[start : start + BATCH] for start in range(0, len(rows), BATCH))
    batches = (torch.from_numpy(images.pixels[part]) for part in parts)
    means = feature_means(
        readout, network, batches, torch.tensor(images.labels[rows]), Threshold(0)
    )
    return solved_layers(moved(means, "cpu"), len(rows), network.spec, readout)
