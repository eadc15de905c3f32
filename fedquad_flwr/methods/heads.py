"""Terms that give the head a shape of their own: a fixed simplex, proxies, or a fit to draws."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from fedquad_flwr.config.rules import POSITIVE, Rule, between
from fedquad_flwr.methods.label_skew import class_counts
from fedquad_flwr.methods.term import FitHead, Step, Term, Visit
from fedquad_flwr.models.network import Network
from fedquad_flwr.objectives.losses import FAR_BELOW
from fedquad_flwr.tensors import Tensors

_DRAWS = Rule("a whole number from 2 to 10,000", lambda n: type(n) is int and 2 <= n <= 10_000)
WIDEST, MOST_PRODUCTS = 512, 2**25  # of the embedding, and in all the classes' covariances


@dataclass
class SimplexHead(Term):
    """FedETF: cross-entropy on cosines with a fixed regular simplex, times a learnt scale that
    starts at `scale`, plus the logarithms of the client's class counts."""

    scale: Annotated[float, POSITIVE]
    needs_head = True
    replayable = True

    def build(self, network: Network) -> nn.Module:
        head: Any = network.head
        classes, width = head.weight.shape
        if width < classes:
            raise ValueError(f"a simplex of {classes} classes needs model.embedding={classes}")
        axes = torch.linalg.qr(torch.randn(width, classes).double()).Q.T
        head.requires_grad_(False).weight.copy_(normalize(axes - axes.mean(0)))
        head.bias.zero_()
        return nn.ParameterDict({"scale": torch.tensor(float(self.scale))})

    def begin(self, visit: Visit) -> None:
        self.prior = visit.hold(class_counts(visit).log().clamp_min(FAR_BELOW))

    def loss(self, step: Step) -> Tensor:
        cosines = step.logits / step.embeddings.norm(dim=1, keepdim=True).clamp_min(1e-12)
        return cross_entropy(self.module["scale"] * cosines + self.prior, step.labels)


@dataclass
class SphereProxies(Term):
    """FedMetric, as we read it: the head's rows are class proxies on the unit sphere. An embedding
    is always pulled to its own, and pushed from another only while their cosine is over `margin`.
    """

    margin: Annotated[float, between(-1, 1)]
    needs_head = True
    replayable = True

    def build(self, network: Network) -> nn.Module:
        head: Any = network.head
        head.weight.data = normalize(head.weight.data)
        nn.init.zeros_(head.bias)
        return head

    def loss(self, step: Step) -> Tensor:
        cosines = normalize(step.embeddings) @ normalize(self.module.weight).T
        own = step.labels[:, None] == torch.arange(cosines.shape[1], device=cosines.device)
        gaps = torch.where(own, 1 - cosines, (cosines - self.margin).relu())
        return gaps.square().sum(1).mean()

    def end(self, visit: Visit) -> None:
        self.module.weight.data.copy_(normalize(self.module.weight.data))
        nn.init.zeros_(self.module.bias)  # an earlier model may have brought one


@dataclass
class VirtualEmbeddings(Term):
    """CCVR: after the last round, fit the head to `draws` from each class's pooled Gaussian."""

    draws: Annotated[int, _DRAWS]
    needs_head = True
    replayable = True
    weighted = False

    def build(self, network: Network) -> None:
        classes, width = len(network.spec.classes), network.spec.embedding
        if width > (widest := min(WIDEST, math.isqrt(MOST_PRODUCTS // classes))):
            raise ValueError(f"{classes:,} covariances need model.embedding={widest} or less")

    def describe(self, embeddings: Tensor) -> Tensors:
        products = embeddings[:, :, None] * embeddings[:, None]
        return {"mean": embeddings, "products": products.flatten(1)}

    def finish(self, means: Tensors, rng: np.random.Generator, fit: FitHead) -> Tensors:
        known = ~means["mean"].isnan().any(1)
        width, mean = means["mean"].shape[1], means["mean"][known].double()[:, None]
        products = means["products"][known].double().unflatten(1, (width, width))
        variances, axes = torch.linalg.eigh(products - mean.mT @ mean)
        # The symmetric root. Rounding or noise can leave a variance below zero.
        root = axes * variances.clamp_min(0).sqrt()[:, None] @ axes.mT
        drawn = mean + torch.from_numpy(rng.standard_normal((len(mean), self.draws, width))) @ root
        labels = known.nonzero()[:, 0].repeat_interleave(self.draws)
        return fit(drawn.flatten(0, 1).float(), labels)
