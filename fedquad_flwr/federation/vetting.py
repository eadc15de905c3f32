"""What the server checks of a real site's replies before it uses them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.executors import Executor, threads
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data import limits
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.images.pixel_range import check_range
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import ERROR_BINS, ONE, no_confidence_sums
from fedquad_flwr.evaluation.metrics import BINS, confusion_shape
from fedquad_flwr.federation.messages import Task
from fedquad_flwr.federation.sums import BadUpdate
from fedquad_flwr.federation.worker import Worker
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors, nest, under

Shapes = dict[str, tuple[int, ...]]

SHARES_ROUNDING = 0.1  # fp32 is several percent off after adding up millions of equal shares


def _whole(low: int, high: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _is_name(value: Any) -> bool:
    """JSON can carry half of a surrogate pair, which no file can hold."""
    whole = isinstance(value, str) and value.encode(errors="replace").decode() == value
    return whole and 0 < len(value) <= 1000


def _are_classes(value: Any) -> bool:
    listed = isinstance(value, list) and 0 < len(value) <= limits.MAX_CLASSES
    return listed and all(map(_is_name, value))


def _is_range(value: Any) -> bool:
    try:
        check_range(value)
    except (FedQuadError, TypeError):
        return False
    return isinstance(value, list)


_HELLO: dict[str, Callable[[Any], bool]] = {
    "name": _is_name,
    "machine": _is_name,
    "data": _is_name,
    "device": ("cpu", "cuda").__contains__,
    "precision": ("fp32", "bf16").__contains__,
    "cores": _whole(1, 1 << 20),
    "classes": _are_classes,
    "size": _whole(limits.MIN_SIZE, limits.MAX_SIZE),
    "channels": _whole(1, limits.MAX_CHANNELS),
    "range": _is_range,
    "validation_images": _whole(0, limits.MAX_IMAGES),
    "reserved_images": _whole(0, limits.MAX_IMAGES),
    "spare_images": _whole(0, limits.MAX_IMAGES),
    "train_images": _whole(1, limits.MAX_IMAGES),
    "test_images": _whole(0, limits.MAX_IMAGES),
    "min_class_count": _whole(1, limits.MAX_IMAGES),
}


def check_hello(details: dict[str, Any], size: int | None, channels: int | None) -> None:
    """`size` and `channels` are those that the site was asked for, if any."""
    wrong = [key for key, fits in _HELLO.items() if not fits(details.get(key))]
    wrong = wrong or [
        key
        for key, fits in {
            "size": size in (None, details["size"]),
            "channels": channels in (None, details["channels"]),
            "spare_images": details["spare_images"] < details["train_images"],
            "moments": _are_moments(details.get("moments"), details["channels"]),
        }.items()
        if not fits
    ]
    if wrong:
        raise BadUpdate(f"its greeting is malformed ({wrong[0]})")


def _are_moments(rows: Any, channels: int) -> bool:
    if not isinstance(rows, list) or len(rows) != 3:
        return False
    if not all(isinstance(row, list) and len(row) == channels for row in rows):
        return False
    return all(
        _whole(1, limits.MAX_IMAGES * limits.MAX_SIZE**2)(count)
        and _whole(0, 255 * count)(total)
        and _whole(0, 255 * total)(squares)
        for count, total, squares in zip(*rows, strict=True)
    )


def check_shapes(found: Tensors, expected: Shapes) -> None:
    for name, shape in expected.items():
        if name not in found or found[name].shape != shape:
            raise BadUpdate(f"its {name} has the wrong shape")
    if len(found) > len(expected):
        raise BadUpdate("it sent a tensor that nobody asked for")


def check_shares(update: Tensors) -> None:
    """Class counts are shares of a client's images. Larger ones would be extra weight."""
    for name, shares in update.items():
        if name.partition("/")[0] in ("class_counts", "share") and (
            shares.min() < 0 or shares.double().sum() > 1 + SHARES_ROUNDING
        ):
            raise BadUpdate(f"its {name} counts more images than it has")


def check_counts(counts: Tensors, classes: int, final: bool, images: int) -> None:
    """A reply to `score`, from a site that has at most this many `images` to score on."""
    shapes: Shapes = {"confusion": confusion_shape(classes)}
    if final:
        shapes |= {"images": (), "gaps": (ERROR_BINS,)}
        shapes |= {"histograms": (2, BINS)} if classes == 2 else {}
    check_shapes(counts, shapes)
    for name in shapes.keys() - {"gaps"}:
        _check_within(name, counts[name], 0, limits.MAX_IMAGES)
        if counts[name].sum() > images:
            raise BadUpdate("it counts more images than it joined with: restart its SuperNode")
    if final:
        most = ONE * int(counts["images"])
        _check_within("gaps", counts["gaps"], -most, most)


def check_confidence_sums(sums: Tensors, images: int) -> None:
    """A reply to `calibrate`, from a site that has at most this many `images` for it."""
    check_shapes(sums, {name: tuple(each.shape) for name, each in no_confidence_sums().items()})
    _check_within("images", sums["images"], 0, images)
    _check_within("right", sums["right"], 0, int(sums["images"]))
    for name in ("confidences", "errors"):
        _check_within(name, sums[name], 0, ONE * int(sums["images"]))


def _check_within(name: str, counts: Tensor, low: int, high: int) -> None:
    if counts.dtype != torch.int64 or counts.min() < low or counts.max() > high:
        raise BadUpdate(f"its {name} holds no counts, or too large ones")


def _is_optional(name: str) -> bool:
    """Whether it is for a term to report, or not."""
    by_the_loop = name in ("reported/loss", "reported/quadruplet_share", "reported/geometry")
    return name.startswith(("reported/", "class_sums/", "class_counts/")) and not by_the_loop


class Rehearsal(Worker):
    """Learns what a round's update consists of, under any method, by a step on made-up images."""

    def __init__(self, cfg: Config, spec: ModelSpec) -> None:
        super().__init__(1)
        runtime = replace(cfg.runtime, device="cpu", precision="fp32")
        self.cfg = replace(cfg, local=replace(cfg.local, epochs=1), runtime=runtime)
        self.spec, self._latest = spec, (0, Shapes())
        # Our terms report the same on every visit. Others' may go by a client's state or images.
        terms = build_terms(cfg.method)
        self._reports_vary = any(not type(t).__module__.startswith("fedquad_flwr.") for t in terms)
        labels = np.array([0, 0, 1, len(spec.classes) - 1])
        shape = (len(labels), spec.size, spec.size, spec.channels)
        images = Images(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), labels)
        self._made_up = Dataset(Path(), spec.classes, (), images, images, np.empty(0))

    def check(self, update: Tensors, round_: int, sent: Tensors) -> None:
        """Raise BadUpdate unless a site could make this update from what it was `sent`."""
        expected = self.shapes(round_, sent)
        if self._reports_vary:
            optional = {name for name in expected.keys() | update.keys() if _is_optional(name)}
            found = {name: tuple(update[name].shape) for name in optional & update.keys()}
            expected = found | {
                k: v for k, v in expected.items() if k in found or k not in optional
            }
            for name in under("class_sums", update) | under("class_counts", update):
                width = expected.get(f"class_sums/{name}", ())[1:2] or (1,)
                rows = (len(self.spec.classes), *width)
                expected |= {f"class_sums/{name}": rows, f"class_counts/{name}": (rows[0], 1)}
        check_shapes(update, expected)

    def shapes(self, round_: int, sent: Tensors) -> Shapes:
        def attend(client: int, lane: Executor) -> Iterator[None]:
            order, shapes = self._order(task), Shapes()
            for _visit in range(visits):  # a first visit, and one with state
                update, state, _ = yield from self._train(order, client, lane)
                shapes |= {name: tuple(each.shape) for name, each in update.items()}
                order = order._replace(states=nest(client, state))
            self._latest = round_, shapes

        visits = min(round_, 2) if self._reports_vary else 1
        if self._latest[0] != round_:
            task = Task("train", self.cfg, self.spec, round_, [0], {"geometry": False}, sent)
            self.replicas(task).on_threads(attend, task.clients, threads(1, 1))
        return self._latest[1]

    def dataset(self, task: Task) -> Dataset:
        return self._made_up

    def images_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        return np.arange(len(dataset.train))
