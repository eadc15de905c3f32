"""Which client holds which training image."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedquad_flwr.config.limits import MAX_CLIENTS
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset, rows_by_value
from fedquad_flwr.data.labels import PRESENT, strata
from fedquad_flwr.data.splits import partition_rules as rules
from fedquad_flwr.data.splits.calibration_images import (
    SITE_MIN_CLASS_COUNT,
    TENTH,
    Holder,
    choose_share,
    rehearses,
    share_is_open,
    size_of,
)
from fedquad_flwr.data.splits.distortion import Distortion, distorted
from fedquad_flwr.data.splits.holdout import hold_out, hold_out_by_hash
from fedquad_flwr.data.splits.labelled import hidden_labels, unlabelled_owners
from fedquad_flwr.data.splits.partition_file import HELD_OUT, load_split
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.seeds import generator

DEFAULT_CLIENTS = 10
MAX_CELLS = 200_000_000  # clients x classes, the size of `Split.counts`


@dataclass(frozen=True, eq=False)
class Split:
    """Every training image is held out or belongs to one client. A client may be empty.

    All but `owners` and `unlabelled` are of the images that keep their label.
    """

    owners: np.ndarray  # (N,) int64: each training image's client, or HELD_OUT
    client_count: int
    source: Dataset  # as it was read
    by_site: bool = False  # the clients are dataset.sites, in that order
    calibration_share: float | None = None  # `eval.calibration_share`, once it is settled
    distortion: Distortion = field(default_factory=Distortion)
    hidden: np.ndarray | None = None  # the mask of the images whose label `data.labelled` hides
    unlabelled_owners: np.ndarray | None = None  # under `data.unlabelled`; see that function

    @cached_property
    def dataset(self) -> Dataset:
        """As the clients hold it, with any feature skew and label noise."""
        return distorted(self.source, self.owners, self.client_count, self.distortion)

    @cached_property
    def clients(self) -> list[np.ndarray]:
        """Each client's sorted indices into dataset.train."""
        return rows_by_value(np.where(self.labelled, self.owners, HELD_OUT), self.client_count)

    @cached_property
    def labelled(self) -> np.ndarray:
        return np.ones(len(self.owners), bool) if self.hidden is None else ~self.hidden

    @cached_property
    def unlabelled(self) -> list[np.ndarray]:
        """Each client's rows without a label, as `Host.unlabelled_of` numbers them."""
        if self.unlabelled_owners is None:
            return [np.empty(0, np.int64)] * self.client_count
        return rows_by_value(self.unlabelled_owners, self.client_count)

    @cached_property
    def reference(self) -> np.ndarray:
        """The images that kNN and the probe go by. If none keeps its label, all of them do."""
        return self.train if len(self.train) else np.flatnonzero(self.owners != HELD_OUT)

    @cached_property
    def validation(self) -> np.ndarray:
        """The held-out images. Without `eval.validation` they serve calibration alone."""
        return np.flatnonzero(self.owners == HELD_OUT)

    @cached_property
    def train(self) -> np.ndarray:
        """The indices of all the clients' images."""
        return np.flatnonzero((self.owners != HELD_OUT) & self.labelled)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.owners[self.train], minlength=self.client_count)

    @cached_property
    def counts(self) -> np.ndarray:
        """Images by client and class."""
        counts = np.zeros((self.client_count, len(self.dataset.classes)), np.int32)
        owners, labels = self.owners[self.train], self.dataset.train.labels[self.train]
        if labels.ndim > 1:
            images, labels = np.nonzero(labels == PRESENT)
            owners = owners[images]
        np.add.at(counts, (owners, labels), 1)
        return counts

    def in_small_class(self, rows: np.ndarray, least: int) -> np.ndarray:
        """The mask of the `rows` with a class of which their client has under `least` images."""
        small, owners, labels = (
            self.counts < least,
            self.owners[rows],
            self.dataset.train.labels[rows],
        )
        if labels.ndim == 1:
            return small[owners, labels]
        return (small[owners] & (labels == PRESENT)).any(1)

    def holders(self, least: int) -> list[Holder]:
        """Each site, under the threshold that it would have if it were real; or else one pool."""
        dataset = self.source
        if not self.by_site:
            return [Holder.of_all(dataset, least)._replace(rows=np.flatnonzero(self.labelled))]
        own = np.where(self.labelled, np.asarray(dataset.train.sites), -1)
        sites = (own, dataset.val.sites if dataset.val else np.empty(0))
        train, val = (rows_by_value(np.asarray(each), self.client_count) for each in sites)
        least = max(least, SITE_MIN_CLASS_COUNT)
        return [Holder(dataset, *rows, least) for rows in zip(train, val, strict=True)]


def split_clients(cfg: Config, dataset: Dataset) -> Split:
    """The clients' images, and those that are held out for validation or calibration."""
    cfg.partition.check("partition.")
    split = _shared_out(cfg, dataset)
    if cfg.privacy.epsilon is not None and cfg.privacy.unit == "group":
        split = replace(split, owners=_with_whole_groups(split.owners, dataset.train.groups))
    split = _with_calibration(cfg, replace(split, hidden=hidden_labels(cfg, split.owners)))
    if not cfg.data.unlabelled:
        return split
    given = (split.owners, split.hidden, split.client_count, split.by_site)
    return replace(split, unlabelled_owners=unlabelled_owners(cfg, dataset, *given))


def _with_whole_groups(owners: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """A group is clipped as one, so the client of its first image gets all of it."""
    if groups is None:
        raise FedQuadError(
            "privacy.unit=group needs each image's group, and the data names none: give a manifest "
            "with a column of patients (data.columns.group), or DICOM images that all name theirs"
        )
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return owners[first][group]


def _with_calibration(cfg: Config, split: Split) -> Split:
    share = cfg.eval.calibration_share
    # A saved split keeps its owners: `fedquad partition` has made this choice already.
    is_open = share_is_open(cfg) and cfg.partition.name != "saved"
    if not is_open and (not share or not cfg.eval.calibrate or len(split.validation)):
        return replace(split, calibration_share=share)
    holders = split.holders(cfg.privacy.min_class_count)
    spare = np.concatenate([holder.spare(share or TENTH, cfg.seed) for holder in holders])
    if is_open:
        held_out = split.owners == HELD_OUT
        reserved = sum(size_of(holder.reserved(held_out)) for holder in holders)
        share = choose_share(cfg, split.sizes, reserved, len(spare), rehearses(cfg, split.by_site))
    owners = split.owners.copy()
    if share:
        owners[spare] = HELD_OUT
    return replace(split, owners=owners, calibration_share=share)


def _shared_out(cfg: Config, dataset: Dataset) -> Split:
    """Hold out the validation images, then share the rest among the clients."""
    name = cfg.partition.name
    if name == "saved":
        return _saved(cfg, dataset)
    if name == "sites" or (name == "dirichlet" and dataset.sites):
        return _sites(cfg, dataset)
    clients = len(dataset.sites) or DEFAULT_CLIENTS if cfg.clients is None else cfg.clients
    _check_clients(clients, dataset)
    kept = ~_held_out(cfg, dataset)
    owners = np.full(len(kept), HELD_OUT, np.int64)
    owners[kept] = _owners(cfg, dataset.train.labels[kept], clients)
    return Split(owners, clients, dataset, distortion=Distortion.of(cfg))


def _owners(cfg: Config, labels: np.ndarray, clients: int) -> np.ndarray:
    partition, rng = cfg.partition, generator(cfg.seed, "partition")
    match partition.name:
        case "iid":
            return rules.iid(len(labels), clients, rng)
        case "quantity":
            return rules.quantity_skew(len(labels), clients, partition.alpha, rng)
        case "classes" if labels.ndim > 1:
            raise FedQuadError(
                "partition=classes gives a client only some classes, which images with several "
                "labels don't allow: use partition=dirichlet with a small partition.alpha"
            )
        case "classes":
            return rules.few_classes(labels, clients, partition.classes_per_client, rng)
    return rules.label_skew(strata(labels), clients, partition.alpha, rng)  # dirichlet, pooled


def _sites(cfg: Config, dataset: Dataset) -> Split:
    sites = len(dataset.sites)
    if not sites or dataset.train.sites is None:
        raise FedQuadError("partition=sites needs data that is split by site, and this isn't")
    if cfg.clients not in (None, sites):
        raise FedQuadError(
            f"clients={cfg.clients}, but the data has {sites} sites, which are the clients. Leave "
            "`clients` out, or pool the sites and split anew with partition=iid or "
            "partition=pooled (Dirichlet)"
        )
    owners = np.where(_held_out(cfg, dataset), HELD_OUT, dataset.train.sites)
    return Split(owners, sites, dataset, by_site=True, distortion=Distortion.of(cfg))


def _saved(cfg: Config, dataset: Dataset) -> Split:
    saved = load_split(Path(str(cfg.partition.path)), dataset)
    _check_clients(saved.clients, dataset)
    if cfg.clients not in (None, saved.clients):
        raise FedQuadError(
            f"clients={cfg.clients}, but {cfg.partition.path} is a split for {saved.clients}"
        )
    owners = saved.owners
    if not saved.validation:
        owners = np.where(_held_out(cfg, dataset), HELD_OUT, owners)
    elif cfg.eval.validation != saved.validation:
        raise FedQuadError(
            f"{cfg.partition.path} holds images out: set eval.validation={saved.validation}"
        )
    return Split(owners, saved.clients, dataset, saved.by_site, distortion=saved.distortion)


def _held_out(cfg: Config, dataset: Dataset) -> np.ndarray:
    """The mask of the validation images. Each site gives its share."""
    train, fraction = dataset.train, cfg.eval.validation
    mask = np.zeros(len(train), bool)
    if not fraction:
        return mask
    sites = np.zeros(len(train), np.int64) if train.sites is None else train.sites
    if cfg.data.private:
        mask = hold_out_by_hash(train, fraction, cfg.seed)
    for index in rows_by_value(sites, len(dataset.sites) or 1):
        if len(index) and not cfg.data.private:
            groups = None if train.groups is None else train.groups[index]
            roles = None if train.roles is None else train.roles[index]
            rng = generator(cfg.seed, "validation")  # the same at a real site
            mask[index] = hold_out(train.labels[index], groups, fraction, rng, roles)
    if train.groups is not None:  # a patient may have been seen at two sites
        mask = np.isin(train.groups, train.groups[mask])
    if mask.all() or not mask.any():
        raise FedQuadError(
            f"eval.validation={fraction} holds out {mask.sum()} of {len(mask)} training images; "
            "training and validation each need some"
        )
    return mask


def _check_clients(clients: int, dataset: Dataset) -> None:
    if MAX_CLIENTS >= clients > (most := MAX_CELLS // max(1, len(dataset.classes))):
        raise FedQuadError(f"with {len(dataset.classes):,} classes, clients is at most {most:,}")
    if not 1 <= clients <= MAX_CLIENTS:
        raise FedQuadError(f"clients must be from 1 to {MAX_CLIENTS:,}, not {clients:,}")
