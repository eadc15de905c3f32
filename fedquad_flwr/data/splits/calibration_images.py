"""Which images calibrate a model. A simulation and a real site choose them with this code."""

from typing import NamedTuple

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.labels import class_counts, with_any
from fedquad_flwr.data.splits.holdout import hold_out
from fedquad_flwr.participation import leaves_out
from fedquad_flwr.seeds import generator

FEWEST = 20  # images; on fewer, the accuracy that the confidence should match is a guess
PLENTY = 1000  # on this many it is known to about 1.5 points
TENTH = 0.1
SITE_MIN_CLASS_COUNT = 5  # at a real site, whatever the server asks

Selection = list[tuple[Images, np.ndarray]]  # splits, each with the rows that are chosen of it


class Holder(NamedTuple):
    """Whoever holds images under one small-class threshold: a site, or all virtual clients."""

    dataset: Dataset
    rows: np.ndarray  # its rows of dataset.train, held out or not
    val_rows: np.ndarray  # and of dataset.val
    least: int  # the threshold: a class with fewer training images counts as small

    @classmethod
    def of_all(cls, dataset: Dataset, least: int) -> "Holder":
        return cls(dataset, np.arange(len(dataset.train)), np.arange(len(dataset.val or ())), least)

    def validation(self, held_out: np.ndarray) -> Selection:
        """Its validation images: those given, and those in the mask `held_out`."""
        given = [(self.dataset.val, self.val_rows)] if self.dataset.val else []
        return [*given, (self.dataset.train, self.rows[held_out[self.rows]])]

    def reserved(self, held_out: np.ndarray) -> Selection:
        """Those of them that are releasable."""
        return self.releasable(self.validation(held_out))

    def releasable(self, selection: Selection) -> Selection:
        """The selection without small classes. It is empty if under `least` images would remain."""
        small = self._class_sizes(self.rows) < self.least
        kept = [(images, rows[~with_any(images.labels[rows], small)]) for images, rows in selection]
        return kept if size_of(kept) >= self.least else []

    def spare(self, share: float, seed: int) -> np.ndarray:
        """The rows to hold out for calibration: about `share` of each class that can spare it.

        A class can't if it would fall under the threshold, or if one image or group is more than
        twice the share. Nothing is held out if the total would be too small to release.
        """
        train, rng = self.dataset.train, generator(seed, "calibration")
        groups = self.rows if train.groups is None else train.groups[self.rows]
        labels = train.labels[self.rows]
        roles = None if train.roles is None else train.roles[self.rows]
        held = hold_out(labels, groups, share, rng, roles)
        before, taken = self._class_sizes(self.rows), self._class_sizes(self.rows[held])
        needed = (before - taken < self.least) | (taken > 2 * share * before)
        held &= ~np.isin(groups, groups[held & with_any(labels, needed)])
        return self.rows[held] if held.sum() >= self.least else self.rows[:0]

    def _class_sizes(self, rows: np.ndarray) -> np.ndarray:
        return class_counts(self.dataset.train.labels[rows], len(self.dataset.classes))


def size_of(selection: Selection) -> int:
    return sum(len(rows) for _, rows in selection)


def share_is_open(cfg: Config) -> bool:
    """Whether the run has yet to choose what it holds out. Published data gives up no images."""
    unset = cfg.eval.calibration_share is None and not cfg.eval.validation
    wanted = cfg.eval.calibrate and cfg.privacy.epsilon is None  # which needs none held out
    return unset and wanted and cfg.data.name == "custom"


def rehearses(cfg: Config, by_site: bool) -> bool:
    """Whether a simulation follows the rules of real sites."""
    return by_site and cfg.privacy.min_class_count > 0


def choose_share(
    cfg: Config, sizes: np.ndarray, reserved: int, spare: int, at_sites: bool
) -> float:
    """The share to hold out: a tenth, unless other images will do or it would be too few.

    `sizes` holds each client's images, `reserved` counts the validation images, and `spare`
    those that a tenth would be.
    """
    if reserved >= FEWEST or spare < FEWEST:
        return 0.0
    if at_sites or cfg.model.init:  # clients that never train can't be used: see `Server._unseen`
        return TENTH
    return 0.0 if leaves_out(cfg, sizes, min(spare, PLENTY)) else TENTH
