"""The arithmetic in training the paper's network."""


def training_flops(size: int) -> float:
    """Of the paper's convolutions for one image, forward and backward."""
    first, second, third = (size**2 * 18 * each for each in (3 * 64, 64 * 128 / 4, 128 * 256 / 16))
    return 2 * first + 3 * (second + third)  # the images need no gradient
