"""A real site's images and state, which only its own operator can name."""

import logging
import math
import socket
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from fedquad_flwr.config.schema import ColumnsConfig, DataConfig
from fedquad_flwr.data.dataset import Dataset, some, sorted_names
from fedquad_flwr.data.labels import class_counts
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.readers.manifests.columns import NeedsManifest
from fedquad_flwr.data.readers.sources import find_source
from fedquad_flwr.data.readers.unlabelled import NoLabels
from fedquad_flwr.data.splits.history import History, check_not_trained_on
from fedquad_flwr.data.splits.holdout import hold_out, hold_out_by_hash
from fedquad_flwr.data.splits.tested_sites import WHOLE, is_named
from fedquad_flwr.deployment.acceptance import foreign_columns, out_of_room, room_on_disk
from fedquad_flwr.deployment.masking import Masking
from fedquad_flwr.deployment.node_config import Refusal, SiteSettings, digest, for_the_server
from fedquad_flwr.deployment.storage import SiteStorage
from fedquad_flwr.errors import FedQuadError, NoRoom
from fedquad_flwr.files import write_atomically
from fedquad_flwr.privacy.cover import cover_cap
from fedquad_flwr.privacy.pins import Refused
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.runs.model_file import model_id
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors, moved

log = logging.getLogger(__name__)


class SiteHost:
    """The `Host` of one client."""

    at_site = True

    def __init__(self, settings: SiteSettings) -> None:
        self.settings, self.storage = settings, SiteStorage(settings.output)
        self.id = digest(f"{socket.gethostname()}{settings.data_path}")
        self.name = settings.name or f"site-{self.id}"
        self.masking, self.lost_state = Masking(settings), False
        self._loaded: dict[str, Dataset] = {}

    def is_tested(self, task: Task) -> bool:
        """Whether it is only tested on. A stock SuperNode may have its name from the server."""
        named = is_named(self.name, task.cfg.data.test_sites)
        return bool(task.details.get("tested", named)) if self.settings.trusts_server else named

    def threshold(self, task: Task) -> Threshold:
        """Only the site's operator can have it train on classes under the threshold."""
        if task.cfg.privacy.epsilon is not None:  # noise hides a rare class, and a threshold can't
            return Threshold(0)
        least = self._least(task)
        return Threshold(least, least if self.settings.cover is None else self.settings.cover)

    def _least(self, task: Task) -> int:
        return max(cover_cap(task.cfg), self.settings.min_class_count)

    def protect(self, task: Task, answer: Callable[[Threshold], Reply]) -> Reply:
        return self.masking.protect(task, self.threshold(task), answer)

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, BadReply | Refused) else for_the_server(error)

    def dataset(self, task: Task) -> Dataset:
        dataset = self.own_dataset(task)
        if task.spec is None:
            return dataset
        if new := sorted_names(set(dataset.classes) - set(task.spec.classes)):
            raise Refusal(f"it has classes that no site had before round 1: {some(new)}")
        return dataset.relabelled(task.spec.classes)

    def images_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        index, least = np.flatnonzero(~self.held_out(task, dataset)), self.threshold(task).least
        if len(index) >= least or self.is_tested(task):
            return index
        if not len(self.unlabelled_of(task, dataset, client)):
            raise Refusal(f"it has fewer than {least} training images")
        return index[:0]  # so few are no group to hide in

    def unlabelled_of(self, task: Task, dataset: Dataset, client: int) -> np.ndarray:
        extra = dataset.unlabelled
        usable = np.flatnonzero(extra.usable(self.held_out(task, dataset)) if extra else [])
        return (
            len(dataset.train) + usable[: 0 if len(usable) < self.threshold(task).least else None]
        )

    def held_out(self, task: Task, dataset: Dataset) -> np.ndarray:
        """The mask of the images for validation, or else for calibration, as in a simulation."""
        settings, rng = task.cfg.eval, generator(task.cfg.seed, "validation")
        train = dataset.train
        if task.cfg.data.private:
            return hold_out_by_hash(train, settings.validation, task.cfg.seed)
        mask = hold_out(train.labels, train.groups, settings.validation, rng, train.roles)
        if settings.calibrate and settings.calibration_share and not settings.validation:
            holder = self.threshold(task).holder(dataset)
            mask[holder.spare(settings.calibration_share, task.cfg.seed)] = True
        return mask

    def keep_history(self, task: Task, model: bytes) -> None:
        """Note what its images were to this final model, for a later `model.init`."""
        path = self._history_file(model_id(model))
        try:
            dataset = self.dataset(task)
            trained = np.flatnonzero(~self.held_out(task, dataset))
            history = History.after(dataset, trained, self._earlier_history(task))
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(path, history.content())
        except (FedQuadError, OSError) as error:  # the site has its model all the same
            log.error("The images that trained this model cannot be noted in %s: %s", path, error)

    def _earlier_history(self, task: Task) -> History | None:
        """None unless this site took part in the run that `model.init` names."""
        earlier = task.cfg.model.init_id
        return History.read(self._history_file(earlier)) if earlier else None

    def _history_file(self, model: str) -> Path:
        return self.settings.home / "histories" / f"{digest(model, 16)}.npy"

    def load_state(self, task: Task, sent: Tensors) -> Tensors:
        if "ticket" not in sent:
            return {}
        kept = self.storage.get_state(f"{task.details['run']}-{self.id}", int(sent["ticket"]))
        self.lost_state = kept is None
        return kept or {}

    def store_state(self, task: Task, state: Tensors) -> Tensors:
        """The state stays here, and the server's checkpoint holds a ticket for it.

        An optimiser's moments show the last few images, and a method may keep a row per image.
        """
        if not state:
            return {}
        ticket = self.storage.put_state(f"{task.details['run']}-{self.id}", moved(state, "cpu"))
        return {"ticket": torch.tensor(ticket)}

    def own_dataset(self, task: Task) -> Dataset:
        """With its own classes. The server says how images are read, but never where they are."""
        asked, shape = task.cfg.data, task.spec or task.cfg.data
        # This site's images may have one label each, while other sites' have several.
        like_others = task.spec and (task.spec.target, asked.labels) == ("several", "auto")
        cfg = DataConfig(
            "custom", str(self.settings.data_path), shape.size, shape.channels, asked.test_fraction,
            columns=ColumnsConfig(**asdict(asked.columns) | self.settings.columns),
            images=self.settings.images,
            range=list(shape.range) if shape.range else None,
            windows=task.spec.windows if task.spec else asked.own_windows,
            labels="several" if like_others else asked.labels,
            rules=asked.rules,
            private=asked.private,
            unlabelled=asked.unlabelled,
            test_sites=WHOLE if self.is_tested(task) else [],
        )  # fmt: skip
        if (key := repr((cfg, task.cfg.model.init_id))) not in self._loaded:
            try:
                dataset = self._load(cfg, self._earlier_history(task))
                if cfg.rules == 1 and not self.settings.trusts_server:
                    self._check_old_rules(cfg, dataset)
            except Refusal:
                raise
            except NoLabels as error:
                name = task.cfg.method["name"]
                raise Refusal(f"it has no labels, and {name} can't train without them") from error
            except NoRoom as error:
                raise out_of_room(self.settings) from error
            except (FedQuadError, OSError) as error:
                log.error("%s", error)
                raise Refusal("its data cannot be read; the site's log says why") from error
            self._check(task, dataset)
            self._loaded[key] = dataset
        return self._loaded[key]

    def _load(self, cfg: DataConfig, history: History | None = None) -> Dataset:
        """The run's columns are for the sites that have a manifest, and this one may not."""
        own = replace(cfg, columns=ColumnsConfig(**self.settings.columns))
        if cfg == own or not _has_manifest(cfg):
            room = math.inf if self.settings.trusts_server else room_on_disk(self.settings)
            return load_dataset(own, room, history)
        if not self.settings.trusts_server:
            raise foreign_columns(cfg.columns, self.settings)
        return load_dataset(cfg, history=history)

    def _check_old_rules(self, cfg: DataConfig, dataset: Dataset) -> None:
        """They pass over a folder's manifest, whose subfolders may be named for patients."""
        if not set(dataset.classes) <= set(self._load(replace(cfg, rules=2)).classes):
            raise Refusal("under data.rules=1, it would send other names than those of its classes")

    def _check(self, task: Task, dataset: Dataset) -> None:
        try:
            check_not_trained_on(task.cfg, dataset)
        except FedQuadError as error:  # it names no file
            raise Refusal(str(error)) from error
        if task.spec and dataset.range and not task.spec.range:
            raise Refusal("its images aren't 8-bit, as those of all sites before round 1 were")
        if task.spec and dataset.target != task.spec.target:
            raise Refusal("its images have several labels each, as no site's had before round 1")
        if task.cfg.data.columns.label and "label" not in self.settings.columns:
            # Class names are sent, so a server could ask for a column of patients' names.
            images = dataset.test if self.is_tested(task) else dataset.train
            sizes = class_counts(images.labels, len(dataset.classes))
            if len(sizes) and np.median(sizes) < self._least(task):
                raise Refusal(
                    "most values in data.columns.label are too rare to be sent as classes: "
                    "its operator can allow that with label-column in --node-config"
                )


def _has_manifest(cfg: DataConfig) -> bool:
    try:
        find_source(cfg)
    except FedQuadError as error:  # any other is about the manifest, and loading it will say so
        return not isinstance(error, NeedsManifest)
    return True
