"""A trained model, with the preprocessing it was trained on."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.device import choose_device
from fedquad_flwr.config.schema import check_shape
from fedquad_flwr.data.images.pixel_range import check_range
from fedquad_flwr.data.images.stream import decoded, with_progress
from fedquad_flwr.data.readers.listing import Picture
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import calibrated
from fedquad_flwr.evaluation.classifiers import classifier
from fedquad_flwr.evaluation.embed import GPU_PIXELS, embed
from fedquad_flwr.inference.inputs import Inputs, pictures
from fedquad_flwr.models.network import Network
from fedquad_flwr.runs.folder import MODEL, RunFolder
from fedquad_flwr.runs.model_file import load_model


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float  # the label's softmax share, from 0 to 1


@dataclass(frozen=True)
class Model:
    network: Network
    centres: Tensor | None  # a row of NaN for a class without one

    @property
    def classes(self) -> tuple[str, ...]:
        return self.network.spec.classes

    def predict(self, images: Inputs) -> list[Prediction]:
        """A prediction for each image in files, folders, manifests, PIL images or arrays."""
        return list(self.predictions(images))

    def predictions(self, images: Inputs) -> Iterator[Prediction]:
        """`predict` as a stream. Unreadable images are named in one error at its end."""
        self.check_classifier()
        batches = self.embedded(pictures(images, self.network.spec.channels))
        return (each for names, embeddings in batches for each in self._named(names, embeddings))

    def embed(self, images: Inputs) -> tuple[list[str], np.ndarray]:
        """The images' paths, and their float32 embeddings as rows."""
        paths: list[str] = []
        rows = [np.empty((0, self.network.spec.embedding), np.float32)]
        for names, embeddings in self.embedded(pictures(images, self.network.spec.channels)):
            paths += names
            rows.append(embeddings.cpu().numpy())
        return paths, np.concatenate(rows)

    def embedded(self, images: Iterable[Picture]) -> Iterator[tuple[list[str], Tensor]]:
        """Names and embeddings, a batch at a time, while the next batches are decoded."""
        spec = self.network.spec
        # Enough to fill a GPU, or to give every core some.
        enough = max(GPU_PIXELS // max(spec.size, 16) ** 2, 16 * torch.get_num_threads())
        names: list[str] = []
        waiting: list[np.ndarray] = []
        unreadable = None
        try:
            batches = decoded(images, spec.size, spec.channels, spec.range)
            for batch in with_progress(batches, None, "Reading"):
                names += batch.names
                waiting.append(batch.pixels)
                if len(names) >= enough:
                    yield names, embed(self.network, np.concatenate(waiting))
                    names, waiting = [], []
        except FedQuadError as error:
            unreadable = error
        if waiting:
            yield names, embed(self.network, np.concatenate(waiting))
        if unreadable:
            raise unreadable

    @torch.no_grad()
    def logits(self, embeddings: Tensor) -> Tensor:
        """By the head, or without one by nearness to the class centres; calibrated if it can be."""
        return calibrated(classifier(self.network, self.centres)(embeddings), self.network.spec)

    def check_classifier(self) -> None:
        if self.network.head is None and (self.centres is None or self.centres.isnan().all()):
            raise FedQuadError("this model has neither a head nor class centres: it can only embed")

    def _named(self, names: list[str], embeddings: Tensor) -> Iterator[Prediction]:
        logits = self.logits(embeddings)
        labels = (self.classes[i] for i in logits.argmax(1).tolist())
        return map(Prediction, names, labels, logits.softmax(1).amax(1).tolist())


def model_path(run: str | os.PathLike[str]) -> Path:
    path = Path(run).expanduser()
    if path.is_dir() and not (path / MODEL).is_file():
        if status := RunFolder(path).summary().get("status"):
            raise FedQuadError(f"{run} has no model yet ({status}): wait, or `fedquad resume` it")
        raise FedQuadError(f"{run} holds no {MODEL}: name the folder of one finished run")
    if not path.exists():
        raise FedQuadError(f"{run} does not exist")
    return path / MODEL if path.is_dir() else path


def load(run: str | os.PathLike[str], device: str = "auto", backbone: str | None = None) -> Model:
    """The model in a run's folder or a .safetensors file, on the GPU if there is one.

    A model with your own backbone needs `backbone`, its class as MODULE.CLASS, which is imported.
    """
    path = model_path(run)
    network, centres, precision = load_model(path, backbone)
    check_shape(network.spec.size, network.spec.channels)
    check_range(network.spec.range or ())
    if centres is not None and centres.shape != (len(network.spec.classes), network.spec.embedding):
        raise FedQuadError(f"{path} is damaged: its class centres don't fit its classes")
    network.bf16 = precision == "bf16"
    where = choose_device(device)
    return Model(network.place(where), None if centres is None else centres.to(where))
