"""How far an accuracy could be off by the luck of its test images."""

import math
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def wilson_interval(percent: float, images: float) -> tuple[float, float]:
    """Wilson's 95% interval, in percent. It holds for few images, and near 0 and 100."""
    share, prior = percent / 100, Z * Z / images
    centre = (share + prior / 2) / (1 + prior)
    reach = math.sqrt(prior * share * (1 - share) + prior * prior / 4) / (1 + prior)
    return max(0.0, 100 * (centre - reach)), min(100.0, 100 * (centre + reach))
