"""What a run reports of its clients' accuracies on their own test images."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any


def personal_summary(accuracies: Iterable[float | None]) -> dict[str, Any]:
    """The entries of summary.json. Each client counts the same, whatever its size."""
    known = [each for each in accuracies if each is not None]
    worst = sorted(known)[: math.ceil(len(known) / 10)]
    return {
        "personal_accuracy": fmean(known) if known else None,
        "personal_worst_tenth": fmean(worst) if known else None,
        "personal_clients": len(known),
    }
