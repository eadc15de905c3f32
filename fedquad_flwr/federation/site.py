"""A real site: one client, whose images only its own operator can name.

All that a site sends is built here or in `Worker`. docs/privacy.md lists it.
"""

import copy
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.device import cuda_fault
from fedquad_flwr.client.executors import Executor
from fedquad_flwr.client.memory import clients_that_fit
from fedquad_flwr.config.schema import ColumnsConfig, DataConfig
from fedquad_flwr.data.dataset import Dataset, Images, some, sorted_names
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.calibration_images import (
    SITE_MIN_CLASS_COUNT,
    TENTH,
    Holder,
    share_is_open,
    size_of,
)
from fedquad_flwr.data.splits.holdout import hold_out
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import calibration, metrics
from fedquad_flwr.evaluation.classifiers import classifier
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.federation.site_settings import Refusal, SiteSettings, for_the_server
from fedquad_flwr.federation.statistics import release
from fedquad_flwr.federation.sums import BadUpdate
from fedquad_flwr.federation.tally import Outcome
from fedquad_flwr.federation.worker import Job, Order, Worker, site_stream
from fedquad_flwr.hardware import cores
from fedquad_flwr.models.network import Network
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors, moved, nest, under

log = logging.getLogger(__name__)

NO_MANIFEST = "data.columns and data.images are for"  # in the refusal of folders and .npz files


class Disk(Protocol):
    """What a site keeps. `run` tells one run, resumed or not, from every other."""

    def put_state(self, run: str, state: Tensors) -> int:
        """Returns a ticket for it."""

    def get_state(self, run: str, ticket: int) -> Tensors | None: ...

    def put_model(self, run: str, name: str, network: Network, centres: Tensor | None) -> None: ...

    def put_model_file(self, run: str, name: str, content: bytes) -> None: ...


class SiteWorker(Worker):
    """Serves one message: Flower starts a process for each."""

    def __init__(self, settings: SiteSettings, disk: Disk) -> None:
        super().__init__(cores())
        self.settings, self.disk = settings, disk
        self._id = _digest(f"{socket.gethostname()}{settings.data_path}")
        self._loaded: dict[str, Dataset] = {}
        self._lost_state = False

    def handle(self, task: Task) -> Reply:
        threads = self.settings.threads or task.cfg.runtime.threads
        runtime = replace(task.cfg.runtime, threads=threads, memory=self.settings.memory)
        cfg = replace(task.cfg, runtime=runtime)
        cfg.data = replace(cfg.data, name="custom")  # a site's images are never published ones
        details = task.details | {"geometry": False}
        return super().handle(replace(task, cfg=cfg, details=details, clients=task.clients[:1]))

    def on_hello(self, task: Task) -> Reply:
        if task.cfg.runtime.device == "cuda" and cuda_fault():
            raise Refusal("runtime.device=cuda, but it has no working GPU")
        dataset, reply = self._own(task), super().on_hello(task)
        _, size, _, channels = dataset.train.pixels.shape
        del reply.details["code"]  # Flower brings the server's own
        holder, held_out = self._holder(task, dataset), self._held_out(task, dataset)
        spare = holder.spare(TENTH, task.cfg.seed) if share_is_open(task.cfg) else ()
        reply.details |= {
            "name": self.settings.name or f"site-{self._id}",
            "machine": _digest(socket.gethostname()),
            "data": _digest(dataset.folder.name, 16),
            "classes": dataset.classes,
            "size": size,
            "channels": channels,
            "range": list(dataset.range or ()),
            "moments": dataset.moments.tolist(),
            "train_images": len(self.images_of(task, dataset, 0)),
            "test_images": len(dataset.test),
            "validation_images": int(held_out.sum()),
            "reserved_images": size_of(holder.reserved(held_out)),
            "spare_images": len(spare),
            "min_class_count": self.min_class_count(task),
        }
        return reply

    def on_train(self, task: Task) -> Reply:
        images = len(self.images_of(task, self.dataset(task), 0))
        with self.replicas(task).borrow() as replica:
            try:
                clients_that_fit(task.cfg, replica.network, images)
            except FedQuadError as error:  # it names no file
                how = "memory=GB in its --node-config"
                raise Refusal(str(error).replace("runtime.memory=GB", how)) from error
        reply = super().on_train(task)
        reply.details["lost_state"] = self._lost_state
        return reply

    def on_centres(self, task: Task) -> Reply:
        dataset = self.dataset(task)
        index, classes = self.images_of(task, dataset, 0), len(dataset.classes)
        labels = torch.tensor(dataset.train.labels[index])
        rows = {"centres": self._embed(task, dataset.train, index)[1]}
        return Reply(tensors=release(rows, labels, classes, self.min_class_count(task)))

    def on_calibrate(self, task: Task) -> Reply:
        """Sums over its reserved images or, if it never trained, over its training images."""
        dataset, centres = self.dataset(task), task.tensors.get("centres")
        holder = self._holder(task, dataset)
        if task.details["reserved"]:
            selection = holder.reserved(self._held_out(task, dataset))
        else:
            selection = holder.releasable([(dataset.train, self.images_of(task, dataset, 0))])
        with self._network(task) as network:
            return Reply(tensors=calibration.confidence_sums(network, centres, selection))

    def on_score(self, task: Task) -> Reply:
        """Counts on the held-out images. The final model is also stored here."""
        dataset, centres = self.dataset(task), task.tensors.get("centres")
        images, index = dataset.test, np.arange(len(dataset.test))
        if task.details.get("validation"):
            images, index = dataset.train, np.flatnonzero(self._held_out(task, dataset))
        network, embeddings = self._embed(task, images, index)
        classify, labels = classifier(network, centres), torch.tensor(images.labels[index])
        if "final" not in task.details:
            counts = metrics.count(classify, network.spec, embeddings, labels, final=False)
            return Reply(tensors=counts)
        network.spec = calibration.with_calibration(network.spec, task.details["calibration"])
        released = self._holder(task, dataset).releasable([(images, index)])
        counts = metrics.count(
            classify, network.spec, embeddings, labels, final=True,
            released=released[0][1] if released else index[:0],
            min_class_count=self.min_class_count(task),
        )  # fmt: skip
        return Reply(_store(task, self.disk.put_model, network, centres), counts)

    def on_store(self, task: Task) -> Reply:
        """The model file of a run that ended while this site was away."""
        return Reply(_store(task, self.disk.put_model_file, task.tensors["file"].numpy().tobytes()))

    def dataset(self, task: Task) -> Dataset:
        """The site's images, with the labels that the sites agreed on."""
        dataset = self._own(task)
        if task.spec is None:
            return dataset
        if new := sorted_names(set(dataset.classes) - set(task.spec.classes)):
            raise Refusal(f"it has classes that no site had before round 1: {some(new)}")
        return dataset.relabelled(task.spec.classes)

    def images_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        index = np.flatnonzero(~self._held_out(task, dataset))
        if len(index) < self.min_class_count(task):
            raise Refusal(f"it has fewer than {self.min_class_count(task)} training images")
        return index

    def stream_of(self, task: Task, dataset: Dataset, client: int) -> int:
        return site_stream(dataset, self.images_of(task, dataset, client))

    def min_class_count(self, task: Task) -> int:
        asked = super().min_class_count(task)
        return max(SITE_MIN_CLASS_COUNT, self.settings.min_class_count, asked)

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, BadUpdate) else for_the_server(error)

    def _train(self, order: Order, client: int, lane: Executor) -> Job:
        """The client's state stays here, and the server's checkpoint holds a ticket for it.

        An optimiser's moments show the last few images, and a method may keep a row per image.
        """
        run, states = f"{order.task.details['run']}-{self._id}", dict(order.states)
        if (ticket := states.pop(f"{client}/ticket", None)) is not None:
            kept = self.disk.get_state(run, int(ticket))
            self._lost_state = kept is None
            states |= nest(client, kept or {})
        update, state, images = yield from super()._train(
            order._replace(states=states), client, lane
        )
        if state:
            state = {"ticket": torch.tensor(self.disk.put_state(run, moved(state, "cpu")))}
        return Outcome(update, state, images)

    def _own(self, task: Task) -> Dataset:
        """The server says how the images are read, but never where they are."""
        asked, shape = task.cfg.data, task.spec or task.cfg.data
        cfg = DataConfig(
            "custom", str(self.settings.data_path), shape.size, shape.channels, asked.test_fraction,
            columns=ColumnsConfig(**asdict(asked.columns) | self.settings.columns),
            images=self.settings.images,
            range=list(shape.range) if shape.range else None,
            rules=asked.rules,
        )  # fmt: skip
        if repr(cfg) not in self._loaded:
            try:
                dataset = self._load(cfg)
            except (FedQuadError, OSError) as error:
                log.error("%s", error)
                raise Refusal("its data cannot be read; the site's log says why") from error
            self._check(task, dataset)
            self._loaded[repr(cfg)] = dataset
        return self._loaded[repr(cfg)]

    def _load(self, cfg: DataConfig) -> Dataset:
        """The run's columns are for the sites that have a manifest, and this one may not."""
        try:
            return load_dataset(cfg)
        except FedQuadError as error:
            if NO_MANIFEST not in str(error):
                raise
        return load_dataset(replace(cfg, columns=ColumnsConfig(**self.settings.columns)))

    def _check(self, task: Task, dataset: Dataset) -> None:
        if task.spec and dataset.range and not task.spec.range:
            raise Refusal("its images aren't 8-bit, as those of all sites before round 1 were")
        if task.cfg.data.columns.label and "label" not in self.settings.columns:
            # Class names are sent, so a server could ask for a column of patients' names.
            sizes = np.bincount(dataset.train.labels, minlength=len(dataset.classes))
            if np.median(sizes) < self.min_class_count(task):
                raise Refusal(
                    "most values in data.columns.label are too rare to be sent as classes: "
                    "its operator can allow that with label-column in --node-config"
                )

    def _holder(self, task: Task, dataset: Dataset) -> Holder:
        return Holder.of_all(dataset, self.min_class_count(task))

    def _held_out(self, task: Task, dataset: Dataset) -> np.ndarray:
        """The mask of the images for validation, or else for calibration, as in a simulation."""
        settings, rng = task.cfg.eval, generator(task.cfg.seed, "validation")
        mask = hold_out(dataset.train.labels, dataset.train.groups, settings.validation, rng)
        if settings.calibrate and settings.calibration_share and not settings.validation:
            holder = self._holder(task, dataset)
            mask[holder.spare(settings.calibration_share, task.cfg.seed)] = True
        return mask

    @contextmanager
    def _network(self, task: Task) -> Iterator[Network]:
        """With the task's weights, and in fp32, as `fedquad predict` computes."""
        cfg = replace(task.cfg, runtime=replace(task.cfg.runtime, precision="fp32"))
        torch.set_num_threads(cfg.runtime.threads or 1)
        with self.replicas(replace(task, cfg=cfg)).borrow() as replica:
            replica.load(under("weights", task.tensors))
            yield replica.network

    def _embed(self, task: Task, images: Images, index: np.ndarray) -> tuple[Network, Tensor]:
        """The embeddings and a copy of the network, both on the CPU."""
        with self._network(task) as network:
            embeddings = embed(network, images.pixels, index).cpu()
            return copy.deepcopy(network).cpu(), embeddings


def _store(task: Task, put: Callable[..., None], *model: Any) -> dict[str, bool]:
    try:
        put(task.details["run"], task.details["final"], *model)
    except OSError as error:
        log.error("The final model cannot be stored: %s", error)
        return {"stored": False}
    return {"stored": True}


def _digest(text: str, digits: int = 8) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:digits]
