"""A trained model, with the preprocessing it was trained on."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.device import choose_device
from fedquad_flwr.config.schema import check_shape
from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.images.pixel_range import check_range
from fedquad_flwr.data.images.stream import decoded, with_progress
from fedquad_flwr.data.readers.listing import Picture
from fedquad_flwr.data.splits.calibration_images import FEWEST
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import calibrated
from fedquad_flwr.evaluation.classifiers import Classifier, classifier
from fedquad_flwr.evaluation.embed import GPU_PIXELS
from fedquad_flwr.inference.enrolled_run import trained_in, write_folder
from fedquad_flwr.inference.fast_path import embed_soon, for_prediction
from fedquad_flwr.inference.gallery import Gallery
from fedquad_flwr.inference.inputs import Inputs, pictures
from fedquad_flwr.models.network import Network
from fedquad_flwr.objectives.targets import TARGETS
from fedquad_flwr.runs.folder import model_path
from fedquad_flwr.runs.model_file import load_model, model_bytes

if TYPE_CHECKING:
    from fedquad_flwr.inference.enrol import Labelled


class Prediction(NamedTuple):
    path: str
    label: str  # of several labels, those that are likelier than not: `a|b`, or `No Finding`
    confidence: float  # the chance that `label` is right, from 0 to 1


class Answer(NamedTuple):
    """All that a model says of an image. The last two are None if it has no threshold."""

    path: str
    top: list[tuple[str, float]]  # labels with their confidences, the likeliest first
    unknown: bool | None  # whether it seems to be of none of the model's classes
    novelty: float | None  # how far its largest logit is under the threshold; above 0 is unknown


@dataclass(frozen=True)
class Model:
    network: Network
    centres: Tensor | None  # a row of NaN for a class without one
    run: Path | None = None  # the folder of the run that trained it, if that is at hand

    def __repr__(self) -> str:
        return f"<Model of {len(self.classes):,} classes: {some(self.classes)}>"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.network.spec.classes

    @cached_property
    def embedding_id(self) -> str:
        """The same for two models if they embed alike, as one does before and after `enrol`."""
        spec = self.network.spec
        reading = (spec.size, spec.channels, spec.range, spec.mean, spec.std, spec.backbone_size)
        digest = hashlib.sha256(repr((reading, spec.readout, spec.windows)).encode())
        for name, tensor in sorted(self.network.state_dict().items()):
            if not name.startswith("head."):
                digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:32]

    def predict(self, images: Inputs) -> list[Prediction]:
        """A prediction for each image in files, folders, manifests, PIL images or arrays."""
        return list(self.predictions(images))

    def predictions(self, images: Inputs) -> Iterator[Prediction]:
        """`predict` as a stream. Unreadable images are named in one error at its end."""
        if self.network.spec.target == "several":
            return (each for each, _ in self.findings(images))
        return (Prediction(each.path, *each.top[0]) for each in self.answers(images))

    def probabilities(self, images: Inputs) -> tuple[list[str], np.ndarray]:
        """The images' paths, and for each a row with the probability of each of `classes`."""
        paths, rows = list[str](), [np.empty((0, len(self.classes)))]
        for names, batch in self._probabilities(images):
            paths += names
            rows.append(batch)
        return paths, np.concatenate(rows)

    def findings(self, images: Inputs) -> Iterator[tuple[Prediction, list[float]]]:
        """For a model of several labels, `predictions` with the probability of each label."""
        return (
            (Prediction(name, *_likeliest_set(self.classes, row)), row)
            for names, batch in self._probabilities(images)
            for name, row in zip(names, batch.tolist(), strict=True)
        )

    def answers(self, images: Inputs, top: int = 1) -> Iterator[Answer]:
        """`predictions` with each image's `top` likeliest classes, and whether it is unknown."""
        self.check_classifier()
        if top < 1:
            raise FedQuadError(f"top must be 1 or more, not {top}")
        batches = self.embeddings(images)
        return (each for names, z in batches for each in self.answers_for(names, z, top))

    def gallery(self, source: Inputs, exact: bool = False) -> Gallery:
        """Images, or a file of `fedquad embed`, made ready to `search`."""
        return Gallery(self, source, exact)

    def enrol(self, images: "Labelled") -> "Model":
        """A new model that also has the classes of these images.

        They are labelled data, such as class folders, or a dict from class names to images. A class
        that was trained stays as it is, and one that was enrolled before gains the images.
        """
        from fedquad_flwr.inference.enrol import enrol

        return enrol(self, images)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Into a new or empty folder, which `load` and the commands take as a run."""
        content = model_bytes(self.network, self.centres, "bf16" if self.network.bf16 else "fp32")
        write_folder(Path(folder).expanduser(), content, self.run)

    def embed(self, images: Inputs) -> tuple[list[str], np.ndarray]:
        """The images' paths, and their float32 embeddings as rows."""
        paths: list[str] = []
        rows = [np.empty((0, self.network.spec.embedding), np.float32)]
        for names, embeddings in self.embeddings(images):
            paths += names
            rows.append(embeddings.cpu().numpy())
        return paths, np.concatenate(rows)

    def embeddings(self, images: Inputs) -> Iterator[tuple[list[str], Tensor]]:
        """`embed` as a stream of batches. An array that needs no decoding skips it."""
        spec, step = self.network.spec, self._batch
        ready = (np.uint8, (spec.size, spec.size, spec.channels))
        if not isinstance(images, np.ndarray) or (images.dtype, images.shape[1:]) != ready:
            return self.embedded(pictures(images, spec.channels))
        parts = (range(len(images))[start : start + step] for start in range(0, len(images), step))
        return (
            ([f"image {row}" for row in rows], embed_soon(self._fast, images[list(rows)]))
            for rows in parts
        )

    def embedded(self, images: Iterable[Picture]) -> Iterator[tuple[list[str], Tensor]]:
        """Names and embeddings, a batch at a time, while the next batches are decoded."""
        spec = self.network.spec
        names: list[str] = []
        waiting: list[np.ndarray] = []
        unreadable = None
        try:
            batches = decoded(images, spec.size, spec.channels, spec.range, windows=spec.windows)
            for batch in with_progress(batches, None, "Reading"):
                names += batch.names
                waiting.append(batch.pixels)
                if len(names) >= self._batch:
                    yield names, embed_soon(self._fast, np.concatenate(waiting))
                    names, waiting = [], []
        except FedQuadError as error:
            unreadable = error
        if waiting:
            yield names, embed_soon(self._fast, np.concatenate(waiting))
        if unreadable:
            raise unreadable

    @torch.no_grad()
    def logits(self, embeddings: Tensor) -> Tensor:
        """By the head, or without one by nearness to the class centres; calibrated if it can be."""
        return calibrated(self._classify(embeddings), self.network.spec)

    def check_classifier(self) -> None:
        if self.network.head is None and (self.centres is None or self.centres.isnan().all()):
            raise FedQuadError("this model has neither a head nor class centres: it can only embed")

    def check_one_label(self, doing: str) -> None:
        if self.network.spec.target != "one":
            raise FedQuadError(f"{doing} needs a model of one label an image, and this has several")

    def check_threshold(self) -> None:
        self.check_one_label("--unknown")
        if self.network.spec.unknown_below is None:
            raise FedQuadError(
                f"this model has no threshold for unknown images: a run sets one from {FEWEST} or "
                "more images that it doesn't train on. Train it with eval.calibration_share=0.1"
            )

    @property
    def _batch(self) -> int:
        """Enough images to fill a GPU, or to give every core some."""
        return max(GPU_PIXELS // max(self.network.spec.size, 16) ** 2, 16 * torch.get_num_threads())

    @cached_property
    def _fast(self) -> Network:
        return for_prediction(self.network)

    @cached_property
    def _classify(self) -> Classifier:
        return classifier(self.network, self.centres)

    def _probabilities(self, images: Inputs) -> Iterator[tuple[list[str], np.ndarray]]:
        """In float64, where near-certain images don't tie."""
        self.check_classifier()
        spec = self.network.spec
        return (
            (names, TARGETS[spec.target].probabilities(self.logits(z).double()).cpu().numpy())
            for names, z in self.embeddings(images)
        )

    @torch.no_grad()
    def answers_for(self, names: list[str], embeddings: Tensor, top: int = 1) -> Iterator[Answer]:
        """`answers` for images that are embedded already."""
        raw, spec = self._classify(embeddings), self.network.spec
        logits = calibrated(raw, spec)
        if top == 1:  # which needs no sorting
            best = logits.argmax(1, keepdim=True)
        else:
            best = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
        columns = (best, TARGETS[spec.target].probabilities(logits).gather(1, best), raw.amax(1))
        for name, row, shares, largest in zip(names, *(c.tolist() for c in columns), strict=True):
            ranked = [(spec.classes[i], share) for i, share in zip(row, shares, strict=True)]
            novelty = None if spec.unknown_below is None else spec.unknown_below - largest
            yield Answer(name, ranked, None if novelty is None else novelty > 0, novelty)


def _likeliest_set(labels: Sequence[str], chances: list[float]) -> tuple[str, float]:
    """As a manifest would have it, and with its chance if the labels are independent."""
    present = [label for label, chance in zip(labels, chances, strict=True) if chance > 0.5]
    return "|".join(present) or "No Finding", math.prod(max(p, 1 - p) for p in chances)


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
    if network.spec.enrolled and (centres is None or network.spec.trained_classes < 1):
        raise FedQuadError(f"{path} is damaged: its enrolled classes don't fit the others")
    network.bf16 = precision == "bf16"
    where = choose_device(device)
    centres = None if centres is None else centres.to(where)
    return Model(network.place(where), centres, trained_in(Path(run).expanduser()))
