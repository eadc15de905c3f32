"""Cover: a class that is rare at one site is safe to learn where other sites have it too.

The sites add up their counts of each class, each capped at five. No site then accounts for more
than five of a total, so a total of ten leaves five images hidden from any one of them.
"""

import logging
from typing import Any, NamedTuple

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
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
    def of_site(cls, counts: np.ndarray, cap: int, to_train: int) -> "Cover":
        capped = np.minimum(counts, cap)
        return cls(capped, capped * (counts < to_train), cap)

    @property
    def is_needed(self) -> bool:
        """Whether any site has a rare class that others cover."""
        return bool(((self.rare > 0) & (self.hidden() >= self.cap)).any())

    def hidden(self, absent: int = 0) -> np.ndarray:
        """From any one site, in a sum that lacks `absent` of the sites that were counted."""
        return self.capped - self.cap * (1 + absent)

    def describe(self, classes: tuple[str, ...]) -> dict[str, Any]:
        """The entry `rare_classes` of summary.json."""
        rows = list(zip(classes, self.rare.tolist(), self.hidden() >= self.cap, strict=True))
        return {
            "covered": [name for name, images, covered in rows if images and covered],
            "left_out": {name: images for name, images, covered in rows if images and not covered},
        }


def can_lose(threshold: Threshold, counts: np.ndarray, cap: int) -> int | None:
    """How many sites may drop out before a class that this site relies on loses its cover.

    None if it relies on none. `counts` are its own training images by class.
    """
    if threshold.hidden is None:
        return None
    margins = [
        threshold.hidden[(counts > 0) & (counts < least) & (threshold.hidden >= least)] - least
        for least in (threshold.least, threshold.to_train)
    ]
    found = np.concatenate(margins)
    return int(found.min()) // cap if len(found) else None


def announce(rare_classes: dict[str, Any], cap: int) -> None:
    if names := rare_classes["covered"]:
        log.info("%s: rare at some sites, but others give cover, so all train on them", some(names))
    if left_out := rare_classes["left_out"]:
        log.warning(
            "%s: too few images in all to give cover, so sites with fewer than %d leave theirs "
            "out (%d images)",
            some(list(left_out)), cap, sum(left_out.values()),
        )  # fmt: skip
