"""By client, for any method: clients train as ever, and all that they send is clipped.

Each tensor of an update has a bound of its own, which follows the clients' typical length.
"""

import math

import torch
from torch import Tensor

from fedquad_flwr.client.private.updates import FAR, LENGTHS_SHARE, NEAR, Part, changes, parts_of
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.local_layers import whole_model
from fedquad_flwr.federation.private.form import Form
from fedquad_flwr.federation.private.releases import Released, Releases
from fedquad_flwr.federation.rehearsal import Rehearsal
from fedquad_flwr.federation.round import group_size, move_model
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.term import overrides
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.statistics import class_means
from fedquad_flwr.tensors import Tensors, nest, size_in_bytes, under

PARAMETERS = "weights/parameters"
# No method needs these, so they are not sent at all.
UNSENT = ("weights/counters", "reported/loss", "reported/quadruplet_share")
LOCAL_SHARE = 0.05  # of the budget, for the final mean of the local layers
SMALL_PART = 0.1  # its share of a sum's budget, beside 1 for the parameters
VARIANCE_FALL = 0.25  # noise may take one of BatchNorm's variances down to this share in a round


class Updates(Form):
    statistic = "update"

    def __post_init__(self) -> None:
        method = self.population.cfg.method
        for name, term in zip(method["terms"], build_terms(method), strict=True):
            if term.needs_each_client or overrides(term, "finish"):
                what = "each client's own means" if term.needs_each_client else "exact statistics"
                raise FedQuadError(
                    f"under privacy.epsilon, the term {name} of {method['name']} can't have "
                    f"{what}, which it needs"
                )

    def shares(self, whole_noise: float) -> dict[str, tuple[float, int]]:
        return {"local_layers": (LOCAL_SHARE, 1)} if self.population.spec.local_layers else {}

    def rounds(self) -> dict[str, int]:
        return {"lengths": 1} | super().rounds()

    def prepare(self, releases: Releases) -> None:
        """A step on made-up images gives the parts, and a round that is forgotten their lengths."""
        cfg, sizes, weights = self.population.cfg, self.population.sizes, self.state.weights
        made_up, _ = Rehearsal(cfg, self.population.spec).visit(1, weights, {}, {})
        sent = {k: t for k, t in changes(made_up, weights).items() if k not in UNSENT and t.numel()}
        large = len(weights["parameters"]) / 2
        shares = {name: 1 if t.numel() > large else SMALL_PART for name, t in sent.items()}
        steps = cfg.local.epochs * math.ceil(sizes[sizes > 0].mean() / cfg.local.batch_size)
        parts = []
        for name, each in sent.items():
            bound = (float(each.norm()) or 1.0) * (steps**0.75 if name == PARAMETERS else 1)
            parts.append(Part(name, tuple(each.shape), bound, shares[name] / sum(shares.values())))
        found = self._ask(releases, "lengths", parts, len(parts), 1)
        self._follow(releases, parts, found.mean, found.deviation, FAR, expected=4.0)

    def step(self, releases: Releases, round_: int) -> None:
        parts = parts_of(releases.notes)
        length = sum(math.prod(part.shape) for part in parts)
        found = self._ask(releases, self.statistic, parts, length + len(parts), round_)
        if not found.share:
            return
        vector, lengths = found.mean.split([length, len(parts)])
        scale, other = (1 - LENGTHS_SHARE) ** -0.5, LENGTHS_SHARE**-0.5
        means = _parted(parts, vector * scale)
        for part in parts:  # a class whose count is within the noise is one that nobody has
            if part.name.startswith("class_counts/"):
                blur = 3 * found.deviation * scale * part.bound / part.share**0.5
                means[part.name] = means[part.name].where(means[part.name] > blur, torch.nan)
        weights = self._changed(self.state.weights, under("weights", means))
        reported = under("reported", means) | class_means(means)
        move_model(self.population.cfg, self.state, weights, reported, found.share)
        self._follow(releases, parts, lengths * other, found.deviation * other, NEAR, expected=0.3)

    def model(self, releases: Releases) -> Replica:
        if not self.population.spec.local_layers:
            return super().model(releases)
        start = {kind: each.cpu() for kind, each in self.replica.untrained_local.items()}
        sent = {kind: t for kind, t in start.items() if len(t) and not kind.endswith("counters")}
        share = (1 - SMALL_PART) / len(sent)
        # Nothing has measured how far they move, so a change is taken to be as long as they are.
        parts = [Part(k, tuple(t.shape), float(t.norm()) or 1.0, share) for k, t in sent.items()]
        parts.append(Part("trained", (), 1.0, SMALL_PART))
        found = releases.ask(
            "local_layers", sum(math.prod(part.shape) for part in parts), details={"parts": parts},
            states=self.client_states, group_size=self._group_size(2, self.state.weights),
        )  # fmt: skip
        means = _parted(parts, found.mean)
        trained = max(float(means.pop("trained")), 3 * found.deviation / SMALL_PART**0.5)
        local = self._changed(start, {kind: each / trained for kind, each in means.items()})
        return whole_model(self.population, self.replica, self.state.weights | local)

    def _ask(
        self, releases: Releases, statistic: str, parts: list[Part], length: int, round_: int
    ) -> Released:
        sent = nest("weights", self.state.weights) | nest("shared", self.state.shared)
        return releases.ask(
            statistic, length, sent, round_, round_, details={"parts": parts},
            states=self.client_states, group_size=self._group_size(round_, sent),
        )  # fmt: skip

    def _group_size(self, round_: int, sent: Tensors) -> int:
        model_bytes = size_in_bytes(sent | self.replica.untrained_local)
        return group_size(round_, bool(self.client_states), model_bytes)

    def _follow(
        self,
        releases: Releases,
        parts: list[Part],
        lengths: Tensor,
        deviation: float,
        reach: float,
        expected: float,
    ) -> None:
        """Move each bound toward its part's length, as far as the noise lets that be believed.

        `expected` is by how many doublings it is typically off.
        """
        scale, clip = reach * len(parts) ** 0.5, self.population.cfg.privacy.clip
        belief = expected**2 / (expected**2 + (deviation * scale) ** 2)
        doublings = (belief * scale * lengths).clamp(-reach, reach).tolist()
        releases.notes["parts"] = [
            part._replace(bound=clip if clip and part.name == PARAMETERS else part.bound * 2**each)
            for part, each in zip(parts, doublings, strict=True)
        ]

    def _changed(self, weights: Tensors, change: Tensors) -> Tensors:
        """Noise must leave no variance at or below zero."""
        moved = {kind: each + change.get(kind, 0) for kind, each in weights.items()}
        for kind in change:
            least = (VARIANCE_FALL * weights[kind]).where(self.replica.variances(kind), -torch.inf)
            moved[kind] = moved[kind].maximum(least)
        return moved


def _parted(parts: list[Part], vector: Tensor) -> Tensors:
    pieces = vector.split([math.prod(part.shape) for part in parts])
    return {
        part.name: piece.view(part.shape) * (part.bound / part.share**0.5)
        for part, piece in zip(parts, pieces, strict=True)
    }
