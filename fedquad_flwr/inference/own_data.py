"""The settings and the images of the run that trained a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.history import History
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference.model import Model
from fedquad_flwr.runs.folder import CONFIG, INIT_HISTORY, RunFolder
from fedquad_flwr.runs.identity import data_id_of, simulated_data_id


def settings_of(run: Path | None) -> Config:
    """The defaults, for a model without its run."""
    return RunFolder(run).config() if run else Config()


def own_data(model: Model) -> tuple[Dataset, np.ndarray]:
    """Its run's data set, labelled with the model's classes, and the rows that were trained on."""
    if not model.run:
        raise FedQuadError(
            f"this model has no run with a {CONFIG} to name a test set: add a PATH of images"
        )
    cfg, spec = settings_of(model.run), model.network.spec
    if RunFolder(model.run).summary().get("mode") == "deployment":
        raise FedQuadError("this run's test images are at its sites: add a PATH of images")
    if cfg.data.cache and not Path(cfg.data.cache).is_dir():  # the run was made elsewhere
        cfg.data.cache = None
    data = replace(cfg.data, size=spec.size, channels=spec.channels)
    dataset = load_dataset(data, history=History.read(model.run / INIT_HISTORY))
    # With other files, the held-out images could be ones that the model trained on.
    changed = data_id_of(model.run) not in (None, simulated_data_id(cfg, dataset))
    if changed or not len(dataset.test):
        raise FedQuadError("the images have changed since this run: add a PATH of test images")
    split = split_clients(cfg, dataset)
    return split.dataset.relabelled(model.classes), split.train
