"""A linear head on a frozen backbone: centre its features, whiten them, take full-batch steps.

Noise is alike in all directions, and whitening makes the gradient so too. Few steps then do.
"""

from functools import cached_property

import torch
from torch import Tensor

from fedquad_flwr.client.private.fixed_features import BIAS, shape_of
from fedquad_flwr.federation.private.form import Form
from fedquad_flwr.federation.private.releases import Released, Releases, known_units
from fedquad_flwr.models.rebuilt import rebuilt
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.tensors import nest

MEAN_SHARE, PRODUCTS_SHARE, WHITENINGS = 0.02, 0.03, 2
MOST_CHANNELS = 2048  # whose products are summed
MOST_BLUR = 0.3  # of products whose length is 1: under more noise, no direction would stand out
RIDGE = 1.0  # times the mean variance, added to each before whitening
LOGIT_NOISE = 1.2  # what the noise of all the steps may add up to in a logit, which sets their size
STEEPEST = 1.5  # a step times the largest variance, past which the steps would swing
UNWHITENED = 0.1  # the share of the variance that is taken to lie in one direction, unless measured


class FixedFeatures(Form):
    statistic = "head_gradient"

    @cached_property
    def _shape(self) -> tuple[int, int]:
        return shape_of(self.replica.network)

    def shares(self, whole_noise: float) -> dict[str, tuple[float, int]]:
        channels = self._shape[1]
        blur = whole_noise * (2 * channels / PRODUCTS_SHARE) ** 0.5 / known_units(self.population)
        if channels > MOST_CHANNELS or blur > MOST_BLUR:
            return {"mean": (MEAN_SHARE, 1)}
        return {"mean": (MEAN_SHARE, 1), "products": (PRODUCTS_SHARE, WHITENINGS)}

    def prepare(self, releases: Releases) -> None:
        positions, channels = self._shape
        mean, spread = _mean_and_spread(releases.ask("mean", positions * channels))
        # Whitened features keep a length of about 1.
        whitening, largest = torch.tensor(1 / spread), UNWHITENED
        for number in range(1, WHITENINGS * ("products" in releases.budget.planned) + 1):
            sent = nest("shared", {"mean": mean, "whitening": whitening})
            further, largest = _whitening(releases.ask("products", channels**2, sent, number))
            whitening = further @ whitening if whitening.ndim else further * whitening
        head = torch.zeros(len(self.population.spec.classes), len(mean) + 1)
        self.state.shared |= {"mean": mean, "whitening": whitening, "head": head}
        releases.notes["largest_variance"] = largest

    def step(self, releases: Releases, round_: int) -> None:
        cfg, shared = self.population.cfg, self.state.shared
        head = shared["head"]
        found = releases.ask(self.statistic, head.numel(), nest("shared", shared), round_, round_)
        if not found.share:
            return
        size = LOGIT_NOISE * (1 - cfg.local.momentum) / (found.deviation * cfg.rounds**0.5)
        images = int(self.population.sizes.sum()) / releases.units()  # of a unit
        size = min(size, STEEPEST / (releases.notes["largest_variance"] * images**0.5))
        shared["head"] = self.descend(head.flatten(), size * found.mean, round_).view(head.shape)

    def model(self, releases: Releases) -> Replica:
        """Centring, whitening and the head, as one linear layer."""
        shared, readout = self.state.shared, self.population.cfg.model.readout
        head, whitening = shared["head"][:, :-1], shared["whitening"]
        if whitening.ndim:
            weight = (head.unflatten(1, self._shape) @ whitening).flatten(1)
        else:
            weight = head * whitening
        layer = {"weight": weight, "bias": BIAS * shared["head"][:, -1] - weight @ shared["mean"]}
        # Under `head`, the embedding stays the backbone's own features.
        solved, passing = ("head", "embedding") if readout == "head" else ("embedding", "head")
        side = weight.shape[readout == "head"]
        same = {"weight": torch.eye(side), "bias": torch.zeros(side)}
        tensors = {f"{solved}.{name}": each for name, each in layer.items()}
        tensors |= {f"{passing}.{name}": each for name, each in same.items()}
        network = rebuilt(self.replica.network, tensors, readout)
        return Replica(network, self.replica.device.type, self.replica.network.bf16)


def _mean_and_spread(found: Released) -> tuple[Tensor, float]:
    """Of features of length 1: their mean, shrunk by its noise, and their distance from it."""
    seen = float(found.mean.square().sum())
    real = min(max(seen - len(found.mean) * found.deviation**2, 0), 0.99)
    kept = real / seen if seen else 0.0
    return kept * found.mean, (1 - kept * real) ** 0.5


def _whitening(found: Released) -> tuple[Tensor, float]:
    """A matrix that keeps the total variance, and the largest share of that in one direction."""
    channels = round(len(found.mean) ** 0.5)
    products = found.mean.double().view(channels, channels)
    variances, axes = torch.linalg.eigh((products + products.T) / 2)
    # Noise alone spreads the variances this far, so those within it can't be told apart.
    blur = found.deviation * (2 * channels) ** 0.5
    typical = max(float(variances.mean()), 1 / channels)
    blurred = variances < typical + blur
    variances[blurred] = variances[blurred].mean().clamp_min(0.1 * typical)
    gains = (variances + RIDGE * typical).rsqrt()
    gains *= (variances.sum() / (variances * gains**2).sum()).sqrt()
    largest = float((variances * gains**2).max() / variances.sum())
    return (axes * gains @ axes.T).float(), largest
