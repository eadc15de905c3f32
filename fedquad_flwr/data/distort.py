"""Strong random changes of a whole batch on its device: one warp, one colour map and one mask.

Each image's change is a function of `DRAWS` integers, so a recorded step can replay it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

DRAWS = 14  # random integers for each image
LEVELS = 2**16  # each is below this
LUMA = (0.299, 0.587, 0.114)  # of red, green and blue in grey


@dataclass(frozen=True)
class Distortion:
    """How far an image may change. Half of the images are also mirrored."""

    least_area: float  # of a crop, which is enlarged to the whole image
    aspect: float  # the crop's sides are in at most this ratio
    shift: float  # of the side, by which the crop may pass the image's edge
    degrees: float  # of rotation
    jittered: float  # the share of the images whose colours change
    jitter: float  # brightness, contrast and saturation are each scaled by 1 ± this
    hue: float  # of a full turn of the colour wheel
    grey: float  # the share of the images that lose their colour
    cutout: float  # of the side, for a square that is painted grey


DISTORTIONS = {
    "strong": Distortion(0.7, 1.2, 0.1, 15, 1.0, 0.4, 0.03, 0.0, 0.3),
    "simclr": Distortion(0.2, 4 / 3, 0.0, 0, 0.8, 0.4, 0.1, 0.2, 0.0),
}


def distort(pixels: Tensor, draws: Tensor, how: Distortion) -> Tensor:
    """Change (N, side, side, channels) uint8 images, by (DRAWS, N) integers below `LEVELS`."""
    uniform = (draws.float() + 0.5) / LEVELS
    images = _recolour(_warp(pixels.float(), uniform[:6], how), uniform[6:12], how)
    if how.cutout:
        line = (torch.arange(pixels.shape[1], device=pixels.device) + 0.5) / pixels.shape[1]
        rows, columns = (line - uniform[12:14, :, None]).abs() < how.cutout / 2
        images = images.masked_fill((rows[:, :, None] & columns[:, None])[..., None], 128)
    return images.round_().clamp_(0, 255).to(torch.uint8).contiguous()


def _warp(images: Tensor, uniform: Tensor, how: Distortion) -> Tensor:
    """Crop, mirror and rotate, reflecting at the edge. An image spans -1 to 1 each way."""
    area, aspect, across, down, mirror, turn = (2 * uniform - 1)[:, :, None, None]
    side = (how.least_area + (1 - how.least_area) * (area + 1) / 2).sqrt()
    stretch = how.aspect ** (aspect / 2)
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    line = (2 * torch.arange(images.shape[1], device=images.device) + 1) / images.shape[1] - 1
    x, y, angle = line * width * mirror.sign(), line[:, None] * height, turn * how.degrees
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    source_x = (cos * x + across * (1 - width + 2 * how.shift)) - sin * y
    source_y = (cos * y + down * (1 - height + 2 * how.shift)) + sin * x
    grid = torch.stack([source_x, source_y], 3)
    warped = grid_sample(images.permute(0, 3, 1, 2), grid, "bilinear", "reflection", False)
    return warped.permute(0, 2, 3, 1)


def _recolour(images: Tensor, uniform: Tensor, how: Distortion) -> Tensor:
    """Brightness and contrast, and for three channels also saturation, hue and grey."""
    chosen, greyed, *amounts = uniform[:, :, None, None, None]
    light, contrast, saturation, hue = ((2 * u - 1) * (chosen < how.jittered) for u in amounts)
    grey = images
    if images.shape[3] == 3:
        red, green, blue = images.split(1, 3)
        grey = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
        angle = 2 * math.pi * how.hue * hue
        # A rotation about the grey axis: this is the cross product with that axis.
        across = (images.roll(1, 3) - images.roll(-1, 3)) / math.sqrt(3)
        colour = (images - grey) * angle.cos() + across * angle.sin()
        images = grey + colour * ((1 + how.jitter * saturation) * (greyed >= how.grey))
    mean = grey.mean((1, 2, 3), keepdim=True)
    return torch.lerp(mean, images, 1 + how.jitter * contrast) * (1 + how.jitter * light)
