"""Cover: a class that is rare at one site is safe to learn where other sites have it too.

The sites add up their counts of each class, each capped at five. No site then accounts for more
than five of a total, so a total of ten leaves five images hidden from any one of them.
"""

import logging
from typing import Any, NamedTuple

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.labels import class_counts, without_small_classes
from fedquad_flwr.data.splits.calibration_images import SITE_MIN_CLASS_COUNT
from fedquad_flwr.privacy.threshold import Threshold

log = logging.getLogger(__name__)


def cover_cap(cfg: Config) -> int:
    """At real sites."""
    return max(SITE_MIN_CLASS_COUNT, cfg.privacy.min_class_count)


class Cover(NamedTuple):
    """Counts by class: of one site, or added up."""

    capped: np.ndarray  # the training images, `cap` at the most from each site
    rare: np.ndarray  # those at sites that have too few to train on without cover
    cap: int

    @classmethod
    def of_site(cls, labels: np.ndarray, classes: int, cap: int, threshold: Threshold) -> "Cover":
        counts = np.minimum(class_counts(labels, classes), cap)
        trained = class_counts(labels[threshold.trainable(labels, classes)], classes)
        sure = _sure_to_be_used(labels, classes, cap, max(threshold.least, threshold.to_train))
        return cls(np.minimum(sure, cap), counts * (trained == 0), cap)

    @property
    def is_needed(self) -> bool:
        """Whether any site has a rare class that others cover."""
        return bool((self.hidden() >= self.cap).any())

    def hidden(self, absent: int = 0) -> np.ndarray:
        """From any one site, in a sum that lacks `absent` of the sites that were counted.

        It is 0 for a class that is rare nowhere, so no site relies on cover without saying so.
        """
        return (self.capped - self.cap * (1 + absent)) * (self.rare > 0)

    def describe(self, classes: tuple[str, ...]) -> dict[str, Any]:
        """The entry `rare_classes` of summary.json."""
        rows = list(zip(classes, self.rare.tolist(), self.hidden() >= self.cap, strict=True))
        return {
            "covered": [name for name, images, covered in rows if images and covered],
            "left_out": {name: images for name, images, covered in rows if images and not covered},
        }


def _sure_to_be_used(labels: np.ndarray, classes: int, cap: int, least: int) -> np.ndarray:
    """For each class, the images that a site with the threshold `least` uses if it has cover.

    Others must not count on the rest: those of a site that asks for more cover than they do, and
    those that have another label which may be left out.
    """

    def kept(covered: np.ndarray) -> np.ndarray:
        needed = np.where(covered & (least <= cap), 0, least)
        return class_counts(labels[without_small_classes(labels, needed, rest=least)], classes)

    if labels.ndim == 1:
        return kept(np.ones(classes, bool))
    sure = kept(np.zeros(classes, bool))
    for label in np.flatnonzero((sure == 0) & (class_counts(labels, classes) > 0)):
        sure[label] = kept(np.arange(classes) == label)[label]
    return sure


def can_lose(threshold: Threshold, cap: int) -> int | None:
    """How many sites may drop out before a rare class loses its cover. None if none has any.

    It follows from the totals alone, so a site's answer doesn't show whose class is rare.
    """
    if (hidden := threshold.hidden) is None:
        return None
    needs = (cap, threshold.least, threshold.to_train or cap)
    margins = np.concatenate([hidden[hidden >= least] - least for least in needs])
    return int(margins.min()) // cap if len(margins) else None


def announce(rare_classes: dict[str, Any], cap: int) -> None:
    if names := rare_classes["covered"]:
        log.info("%s: rare at some sites, but others give cover, so all train on them", some(names))
    if left_out := rare_classes["left_out"]:
        log.warning(
            "%s: too few images in all to give cover, so sites with fewer than %d leave theirs "
            "out (%d images)",
            some(list(left_out)), cap, sum(left_out.values()),
        )  # fmt: skip
