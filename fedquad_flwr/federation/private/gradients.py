"""DP-SGD across clients: a round is one step, on the clipped gradients of a Poisson sample."""

import torch
from torch import nn

from fedquad_flwr.client.private.gradients import CENTRES_SHARE
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.private.form import Form
from fedquad_flwr.federation.private.releases import Releases
from fedquad_flwr.methods.build import build_terms, check_per_image
from fedquad_flwr.tensors import nest

CENTRES_MOMENTUM = 0.9  # one round's centres alone would be mostly noise


class Gradients(Form):
    statistic = "gradient"

    def __post_init__(self) -> None:
        cfg, spec = self.population.cfg, self.population.spec
        check_per_image(cfg.method, spec.target)
        for name, layer in self.replica.network.train().named_modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                raise FedQuadError(
                    f"under privacy.unit={cfg.privacy.unit}, a trained network can't have "
                    f"BatchNorm, which mixes images, and {spec.backbone} has {name}: use cnn_gn or "
                    "resnet18_gn, model.frozen=true, or privacy.unit=client"
                )

    def unit_rate(self) -> float:
        cfg = self.population.cfg
        images = cfg.participation * int(self.population.sizes.sum())
        return min(1.0, float(f"{cfg.local.batch_size / images:.2g}"))

    def prepare(self, releases: Releases) -> None:
        spec = self.population.spec
        if any(term.partners for term in build_terms(self.population.cfg.method)):
            self.state.shared["centres"] = torch.zeros(len(spec.classes), spec.embedding)

    def step(self, releases: Releases, round_: int) -> None:
        state, clip = self.state, self.population.cfg.privacy.clip
        parameters, centres = state.weights["parameters"], state.shared.get("centres")
        sizes = [len(parameters), 0 if centres is None else centres.numel()]
        sent = nest("weights", state.weights) | nest("shared", state.shared)
        found = releases.ask(self.statistic, sum(sizes), sent, round_, round_)
        gradient, sums = found.mean.split(sizes)
        if centres is not None:
            gradient = gradient / (1 - CENTRES_SHARE) ** 0.5
            state.shared["centres"] = CENTRES_MOMENTUM * centres + sums.view(centres.shape)
        moved = self.descend(parameters, clip * gradient, round_)
        state.weights = state.weights | {"parameters": moved}
