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


def paired_interval(only_first: int, only_second: int, images: int) -> tuple[float, float]:
    """The 95% interval, in points, of one model's accuracy minus another's on the same images.

    It takes the images that only the first got right, and those that only the second did. Adding
    one to each (Bonett and Price's adjustment) makes it hold for few images too.
    """
    first, second = (only_first + 1) / (images + 2), (only_second + 1) / (images + 2)
    gain = first - second
    reach = Z * math.sqrt((first + second - gain * gain) / (images + 2))
    return max(-100.0, 100 * (gain - reach)), min(100.0, 100 * (gain + reach))
