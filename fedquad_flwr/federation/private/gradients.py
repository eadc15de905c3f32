"""DP-SGD across clients: a round is one step, on the clipped gradients of a Poisson sample."""

import numpy as np
import torch
from torch import Tensor, nn

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.private.form import Form
from fedquad_flwr.federation.private.releases import Releases
from fedquad_flwr.methods.build import build_terms, check_per_image
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import nest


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

    def step(self, releases: Releases, round_: int) -> None:
        state, cfg = self.state, self.population.cfg
        sent, parameters = nest("weights", state.weights), state.weights["parameters"]
        if any(term.partners for term in build_terms(cfg.method)):
            sent["shared/centres"] = self._centres()
        found = releases.ask(self.statistic, len(parameters), sent, round_, round_)
        moved = self.descend(parameters, found.mean * (cfg.privacy.clip or 1), round_)
        state.weights = state.weights | {"parameters": moved}

    def _centres(self) -> Tensor:
        """Where quadruplets pull each class: along its row of the head, or else a fixed axis.

        Neither costs any budget. The embeddings' own sums by class would, and be mostly noise.
        """
        spec, named = self.population.spec, self.replica.named(self.state.weights)
        if "head.weight" in named and named["head.weight"].any():
            return named["head.weight"].cpu().contiguous()
        shape = len(spec.classes), spec.embedding
        return torch.from_numpy(
            generator(self.population.cfg.seed, "centres").standard_normal(shape, np.float32)
        )
