"""Which images validate a model. A simulation and a real site choose them with this code."""

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.calibration_images import Selection
from fedquad_flwr.errors import FedQuadError


def validation_images(cfg: Config, dataset: Dataset, held_out: np.ndarray) -> Selection:
    """A given val split, and with `eval.validation` the training images in the mask `held_out`."""
    given = [(dataset.val, np.arange(len(dataset.val)))] if dataset.val else []
    drawn = cfg.eval.validation and held_out.any()
    return given + ([(dataset.train, np.flatnonzero(held_out))] if drawn else [])


def check_patience(cfg: Config, validates: bool) -> None:
    if cfg.eval.patience and not validates:
        raise FedQuadError(
            "eval.patience stops on validation images, and there are none: set "
            "eval.validation=0.1, or give a val split as well as a test split"
        )
