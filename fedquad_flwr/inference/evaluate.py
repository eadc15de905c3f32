"""Scoring a finished run again. Nothing here writes to the run."""

import copy
import logging
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.dataset import encoded, positions, some
from fedquad_flwr.data.labels import renumbered
from fedquad_flwr.data.readers.several_labels import LabelLists
from fedquad_flwr.data.readers.sources import own_source
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.classifiers import headless_labels
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.retrieval import retrieval, retrieval_among
from fedquad_flwr.evaluation.score import Scores
from fedquad_flwr.inference.model import Model
from fedquad_flwr.inference.own_data import own_data, settings_of
from fedquad_flwr.runs.folder import RunFolder

log = logging.getLogger(__name__)


def evaluate(model: Model, path: Path | None = None, positive: str | None = None) -> dict[str, Any]:
    """Scores under the names of summary.json, on `path` or else on the run's own test set."""
    model.check_classifier()
    cfg = settings_of(model.run)
    positive = cfg.eval.positive_class if positive is None else positive
    index = 1
    if positive is not None and len(model.classes) == 2:
        index = int(positions([positive], model.classes)[0])
    if path is None:
        scores, more = _own_test_set(model, index)
    else:
        unseen = RunFolder(model.run).summary().get("unseen_classes", []) if model.run else []
        unseen = [name for name in unseen if name not in model.classes]  # some may be enrolled
        scores, more = _new_test_set(model, path, cfg.data, index, unseen)
    if scores is None:
        return more
    result = {"classes": model.classes, "test_images": len(scores.labels)}
    summary = scores.summary(calibrated=model.network.spec)
    del summary["embedding"]["centre_shift"]
    if "retrieval" not in more:
        more["retrieval"] = retrieval(scores.embeddings, scores.label_sets)
    return result | summary | {key: value for key, value in more.items() if value}


def _own_test_set(model: Model, positive: int) -> tuple[Scores | None, dict]:
    """The scores, and the entries for the sites and for any unseen classes."""
    cfg, network = settings_of(model.run), model.network
    dataset, index = own_data(model)
    queries = embed(network, dataset.test.pixels)
    predictions = {}
    if dataset.target == "one" and set(cfg.eval.scores) - {"head"}:
        as_trained = copy.copy(network)
        as_trained.bf16 = cfg.runtime.precision == "bf16"
        train = embed(as_trained, dataset.train.pixels, index)
        known = torch.tensor(dataset.train.labels[index], device=train.device)
        predictions = headless_labels(cfg.eval.scores, train, known, queries, len(model.classes))
    labels = torch.tensor(dataset.test.labels)
    scores = Scores(network, model.centres, queries, labels, predictions, positive=positive)
    more: dict[str, Any] = {"sites": scores.by_site(dataset.sites, dataset.test.sites)}
    if dataset.unseen:
        more["retrieval"] = retrieval_among(network, dataset.unseen)
        more["unseen_classes"] = dataset.unseen_classes
    return scores, more


def _new_test_set(
    model: Model, path: Path, data: DataConfig, positive: int, unseen: list[str]
) -> tuple[Scores | None, dict]:
    """The test split if there is one, else the val split, else every image.

    Images of the run's `unseen` classes serve retrieval alone. With no others there are no scores.
    """
    spec = model.network.spec
    asked = "several" if (spec.target, data.labels) == ("several", "auto") else data.labels
    listing = own_source(path, spec.channels, data.columns, asked).read()
    if listing.several and spec.target == "one":
        raise FedQuadError(f"{path} has several labels an image, and this model gives one")
    split = next(each for each in ("test", "val", "train") if each in listing.splits)
    chosen = [each == split for each in listing.splits]
    for note in listing.notes:
        log.info("%s", note)
    log.info("Scoring all the images" if split == "train" else f"Scoring the {split} split")
    names = (*model.classes, *unseen)
    if listing.several:
        labels = torch.tensor(_shared_labels(listing.several, listing.labels, model)[chosen])
        known = torch.ones(len(labels), dtype=torch.bool)
    else:
        labels = torch.tensor(positions(list(compress(listing.labels, chosen)), names))
        known = labels < len(model.classes)
    embeddings = torch.cat([z for _, z in model.embedded(compress(listing.pictures(), chosen))])
    more: dict[str, Any] = {}
    if not known.all():
        more["retrieval"] = retrieval(embeddings[~known], labels[~known])
        more["unseen_classes"] = [names[each] for each in labels[~known].unique().tolist()]
    if not known.any():
        return None, more
    tested = (embeddings[known], labels[known])
    scores = Scores(model.network, model.centres, *tested, {}, positive=positive)
    sites = compress(compress(listing.sites or [], chosen), known.tolist())
    return scores, more | {"sites": scores.by_site(*encoded(list(sites)))}


def _shared_labels(lists: LabelLists, cells: list[str], model: Model) -> np.ndarray:
    """The images' labels, in the model's columns. Another hospital may record further ones."""
    (names, matrix), classes = lists.matrix(cells), model.classes
    shared = np.isin(names, classes)
    if not shared.any():
        raise FedQuadError(f"none of the labels {some(names)} is the model's: {some(classes)}")
    if not shared.all():
        log.warning("not scored, as the model lacks them: %s", some([*compress(names, ~shared)]))
    places = positions([*compress(names, shared)], classes)
    return renumbered(matrix[:, shared], places, len(classes), lists.unnamed)
