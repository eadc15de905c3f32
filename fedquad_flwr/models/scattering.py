"""Features that no image has shaped: a wavelet scattering transform, and random patch detectors.

With nothing to train, all of a privacy budget is left for the classifier. The scattering follows
Bruna and Mallat (2013), and the detectors follow Coates, Lee and Ng (2011).
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, interpolate, normalize, pad

ANGLES = 8
GRID = 4  # each map is pooled to GRID x GRID, of which the mirror image makes half redundant
PATCH, DETECTORS = 5, 64  # a patch's side; each detector also comes mirrored, and negated
SIDES = (32, 64)  # images are resized to the nearer one


class Scattering(nn.Module):
    """A row of length 1 for each image, about the same for its mirror image.

    It holds the values of all the maps at one position, then at the next.
    """

    positions = GRID * GRID // 2
    resize: Tensor
    colours: Tensor
    fine: Tensor
    middle: Tensor
    coarse: Tensor
    whitening: Tensor
    detectors: Tensor

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        side = min(SIDES, key=lambda each: abs(each - size))
        colours = _cosines(channels)
        whitening, detectors = _patch_filters(colours)
        resize = interpolate(
            torch.eye(size)[None, None], (side, size), None, "bilinear", antialias=True
        )
        tensors = {"resize": resize[0, 0], "colours": colours[:3, :, None, None]}
        tensors |= {"whitening": whitening, "detectors": detectors}
        tensors |= {name: _wavelets(2**i) for i, name in enumerate(("fine", "middle", "coarse"))}
        for name, tensor in tensors.items():
            self.register_buffer(name, torch.as_tensor(tensor, dtype=torch.float32).clone())
        self.features = self(torch.zeros(1, channels, size, size)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        images = self.resize @ images @ self.resize.T
        blocks = [*self._scattering(conv2d(images, self.colours)), self._detections(images)]
        # A block's mean is much the same in all images, and would outweigh what differs.
        centred = [each - each.mean((1, 2), keepdim=True) for each in blocks]
        return normalize(torch.cat(centred, 1).mT.flatten(1))

    def _scattering(self, colours: Tensor) -> list[Tensor]:
        """The gains make the blocks vary about equally over photographs."""
        edges = _modulus(colours[:, :1], self.fine, 1)  # of brightness alone
        around = avg_pool2d(edges.mean(1, keepdim=True), 5, 1, 2, count_include_pad=False)
        fine = avg_pool2d(edges.sqrt(), 2)
        middle = _modulus(colours, self.middle, 2).sqrt()
        first = [fine, middle, _modulus(colours, self.coarse, 4).sqrt()]
        if colours.shape[1] > 1:
            first.append(2 * _modulus(colours[:, 1:], self.fine, 2).sqrt())
        second = [
            _modulus(fine, self.fine, 1),
            _modulus(fine, self.middle, 2),
            _modulus(middle[:, :ANGLES], self.middle, 2),
        ]
        return [
            0.15 * _folded(_pooled(colours)),
            0.6 * _folded(_pooled(edges / (around + 0.02)), 1),
            *(_folded(_pooled(each), 1) for each in first),
            *(3 * _folded(_pooled(each).sqrt(), 2) for each in second),
        ]

    def _detections(self, images: Tensor) -> Tensor:
        """How far each whitened patch of unit contrast reaches past each detector's threshold."""
        images = images.contiguous(memory_format=torch.channels_last)
        contrast = (conv2d(images, self.whitening).square().mean(1, keepdim=True) + 0.1).sqrt()
        found = conv2d(images, self.detectors).div_(contrast)
        above, below = avg_pool2d(found.clamp_min(0.5), 2), avg_pool2d(found.clamp_max(-0.5), 2)
        pooled = _pooled(torch.cat([above - 0.5, -0.5 - below], 1)).clamp_min(0).sqrt()
        return 0.6 * _halved(pooled + pooled.unflatten(1, (-1, 2)).flip(2, 4).flatten(1, 2))


def _modulus(maps: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    """For each map and each angle, the strength of the waves that run that way."""
    alone = pad(maps.flatten(0, 1)[:, None], [wavelets.shape[-1] // 2] * 4, "replicate")
    real, imaginary = conv2d(alone, wavelets, stride=stride).chunk(2, 1)
    strength = torch.addcmul(real.square(), imaginary, imaginary).sqrt()
    return strength.reshape(-1, maps.shape[1] * ANGLES, *strength.shape[2:])


def _pooled(maps: Tensor) -> Tensor:
    """Means under GRID x GRID overlapping Gaussian windows."""
    side, device = maps.shape[-1], maps.device
    places = (torch.arange(side, device=device) + 0.5) * GRID / side
    windows = (-2 * (places - torch.arange(GRID, device=device)[:, None] - 0.5) ** 2).softmax(1)
    return windows @ maps @ windows.T


def _folded(pooled: Tensor, angles: int = 0) -> Tensor:
    """Add what the mirror image would give. It reverses each of the maps' axes of `angles`."""
    axes = tuple(range(2, 2 + angles))
    mirrored = pooled.unflatten(1, (-1, *[ANGLES] * angles)).flip(*axes, -1)
    return _halved(pooled + mirrored.flatten(1, -3))


def _halved(symmetric: Tensor) -> Tensor:
    return symmetric[..., : GRID // 2].flatten(2)


def _wavelets(scale: int) -> np.ndarray:
    """Morlet wavelets: the real part at each angle, and then the imaginary parts."""
    reach = 2 * scale + 1
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1] / scale
    angles = math.pi * (np.arange(ANGLES)[:, None, None] + 0.5) / ANGLES
    along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    window = np.exp(-(along**2 + across**2 / 4) / (2 * 0.8**2))
    window /= window.sum((1, 2), keepdims=True)
    wave = np.exp(0.75j * math.pi * along)
    wavelets = window * (wave - (window * wave).sum((1, 2), keepdims=True))
    return np.concatenate([wavelets.real, wavelets.imag])[:, None]


def _cosines(channels: int) -> np.ndarray:
    """An orthonormal basis of colours: brightness, and then opposed colours."""
    basis = np.cos(math.pi * np.outer(np.arange(channels), np.arange(channels) + 0.5) / channels)
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)


def _patch_filters(colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Filters that whiten a photograph's patches, and random detectors among the whitened ones.

    The covariance is a formula, in which correlation fades with distance, so no data is needed.
    """
    places = np.argwhere(np.ones((PATCH, PATCH)))
    apart = np.square(places[:, None] - places).sum(2)
    covariance = np.kron(np.outer(colours[0], colours[0]), 3 * (1 + apart / 1.7) ** -0.2)
    for order, colour in enumerate(colours[1:], 1):
        covariance += np.kron(np.outer(colour, colour), 0.2 / order**2 * (1 + apart / 9) ** -0.2)
    centring = np.eye(len(covariance)) - 1 / len(covariance)
    variances, axes = np.linalg.eigh(centring @ covariance @ centring)
    variances, floor = variances.clip(0), 0.003
    whitening = (axes * (variances + floor) ** -0.5) @ axes.T @ centring
    # A fixed draw, so that the network is the same for every seed.
    drawn = np.random.default_rng(0).standard_normal((DETECTORS, len(axes)))
    drawn = drawn @ (axes * np.sqrt(variances / (variances + floor))) @ axes.T
    shape = (-1, len(colours), PATCH, PATCH)
    detectors = (drawn / np.linalg.norm(drawn, axis=1, keepdims=True) @ whitening).reshape(shape)
    return whitening.reshape(shape), np.stack([detectors, detectors[..., ::-1]], 1).reshape(shape)
