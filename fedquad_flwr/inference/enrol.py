"""Adding classes to a model from a few images each, with no training."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor, nn

from fedquad_flwr.config.limits import MAX_CLASSES, check_count
from fedquad_flwr.data.dataset import canonical, positions, some, sorted_names
from fedquad_flwr.data.readers.listing import Picture
from fedquad_flwr.data.readers.sources import own_source
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.classifiers import centre_logits
from fedquad_flwr.evaluation.enrolled import Nearness
from fedquad_flwr.evaluation.geometry import subsample
from fedquad_flwr.evaluation.sample_centres import sample_centres
from fedquad_flwr.inference.inputs import Inputs, pictures
from fedquad_flwr.inference.model import Model
from fedquad_flwr.inference.own_data import own_data, settings_of
from fedquad_flwr.models.network import Network

log = logging.getLogger(__name__)

# Class folders, a manifest or an .npz; or else each class's images, by its name.
Labelled = str | os.PathLike[str] | Mapping[str, Inputs]

SCALED_ON = 256  # classes whose centres set the scale of the enrolled classes' logits


@torch.no_grad()
def enrol(model: Model, images: Labelled) -> Model:
    """See `Model.enrol`."""
    model.check_classifier()
    model.check_one_label("Enrolling")
    spec, trained = model.network.spec, model.network.spec.trained_classes
    listed, labels = _labelled(model, images)
    new = sorted_names(set(map(canonical, labels)) - set(map(canonical, spec.classes)))
    classes = (*spec.classes, *new)
    check_count(len(classes), MAX_CLASSES, "classes")
    index = torch.tensor(positions(labels, classes))
    counts = index.bincount(minlength=len(classes))

    centres = torch.full((len(classes), spec.embedding), torch.nan)
    if model.centres is not None and not model.centres.isnan().all():
        centres[: len(spec.classes)] = model.centres
    elif not counts[:trained].all():
        centres[:trained] = _from_training_images(model)
    kept = ~centres[:, 0].isnan() & (torch.arange(len(classes)) < trained)
    if ignored := list(compress(classes, (kept & (counts > 0)).tolist())):
        if not counts[~kept].any():
            raise FedQuadError(
                f"the model was trained on {some(ignored)}, so there is no class to add. To learn "
                "from more of their images, train with model.init"
            )
        log.info("%s: the model was trained on these, so they stay as they are", some(ignored))

    # A class that was enrolled before gets the mean of its earlier images and these.
    before = torch.tensor([0] * trained + [*spec.enrolled] + [0] * len(new))
    sums, start = centres.nan_to_num().double() * before[:, None], 0
    for names, embeddings in model.embedded(listed):
        sums.index_add_(0, index[start : (start := start + len(names))], embeddings.cpu().double())
    means = (sums / (before + counts)[:, None]).float()
    centres = torch.where(kept[:, None], centres, means).to(model.network.mean.device)

    if spec.head and (lacking := list(compress(classes, centres[:, 0].isnan().tolist()))):
        log.warning(
            "the model holds no centre of %s, so their images may go to an enrolled class. Enrol a "
            "few images of each to prevent that",
            some(lacking),
        )

    network = _with_room(model.network, len(new))
    network.spec = replace(
        spec,
        classes=classes,
        enrolled=tuple((before + counts)[trained:].tolist()),
        enrolled_scale=_scale(model.network, centres),
        # The new classes' images get no noise, so the guarantee is not this model's.
        epsilon=None,
        delta=None,
        unit=None,
    )
    return replace(model, network=network, centres=centres)


def _labelled(model: Model, images: Labelled) -> tuple[Iterable[Picture], list[str]]:
    """The pictures, and each one's class. A test split is left for testing."""
    channels = model.network.spec.channels
    if isinstance(images, Mapping):
        found = {name: list(pictures(each, channels)) for name, each in images.items()}
        if not found or not all(isinstance(name, str) and name and found[name] for name in found):
            raise FedQuadError("each class to enrol needs a name, as text, and an image or more")
        labels = [name for name in found for _ in found[name]]
        return [picture for each in found.values() for picture in each], labels
    listing = own_source(Path(images), channels, settings_of(model.run).data.columns).read()
    chosen = [split != "test" for split in listing.splits]
    if not any(chosen):
        chosen = [True] * len(chosen)
    elif not all(chosen):
        log.info("The test split's %d images are not enrolled", chosen.count(False))
    return compress(listing.pictures(), chosen), list(compress(listing.labels, chosen))


def _from_training_images(model: Model) -> Tensor:
    """The centres of a model that was stored without them."""
    if model.network.spec.epsilon:
        raise FedQuadError(
            "a private model holds no class centres, and its training images must not give exact "
            "ones. Beside the new classes, give a few images of each of its own: "
            + some(model.classes)
        )
    try:
        dataset, rows = own_data(model)
    except FedQuadError as error:
        raise FedQuadError(
            "this model holds no class centres, and the images that it was trained on aren't here. "
            f"Beside the new classes, give a few images of each of its own: {some(model.classes)}"
        ) from error
    return sample_centres(model.network, dataset.train, rows)


def _with_room(network: Network, classes: int) -> Network:
    """A copy whose head has rows of zeros for so many more classes, which it doesn't decide."""
    network = copy.copy(network)  # the other layers are shared, since nothing changes them
    network._modules = network._modules.copy()
    if head := copy.deepcopy(network.head):
        network.head = head
        head.weight = nn.Parameter(nn.functional.pad(head.weight, (0, 0, 0, classes)))
        head.bias = nn.Parameter(nn.functional.pad(head.bias, (0, classes)))
        head.out_features += classes
    return network


def _scale(network: Network, centres: Tensor) -> float:
    """How many logits a unit of cosine is worth, going by the trained classes' own centres."""
    trained = network.spec.trained_classes
    present = (~centres[:trained, 0].isnan()).nonzero()[:, 0]
    some_centres = centres[present[subsample(len(present), SCALED_ON)]]
    classify = network.head or partial(centre_logits, centres=centres)
    logits = classify(some_centres)[:, present]
    cosines = Nearness(centres, trained)(some_centres)[:, present]
    lags = [(each.amax(1, keepdim=True) - each).sum() for each in (logits, cosines)]
    if not (scale := float(lags[0] / lags[1])) > 0:
        raise FedQuadError("this model tells no two classes apart, so nothing can be added to it")
    return float(f"{scale:.3g}")
