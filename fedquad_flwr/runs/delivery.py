"""The final model, stored at a real site."""

import logging
from itertools import count
from pathlib import Path

from torch import Tensor

from fedquad_flwr.models.network import Network
from fedquad_flwr.runs.folder import MODEL
from fedquad_flwr.runs.model_file import save_model

log = logging.getLogger(__name__)


def deliver(folder: Path, network: Network, centres: Tensor | None) -> None:
    """An earlier model of the same name stays: this one goes to NAME_2, and so on."""
    folders = (folder if n == 1 else folder.with_name(f"{folder.name}_{n}") for n in count(1))
    free = next(each for each in folders if not (each / MODEL).exists())
    free.mkdir(parents=True, exist_ok=True)
    save_model(free / MODEL, network, centres, "fp32")
    log.info("The final model is in %s", free)
