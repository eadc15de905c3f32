"""A run under `privacy.epsilon`, from its budget to its final model."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from fedquad_flwr.client.private.statistics import PATCH_SCALE, TEMPERATURES
from fedquad_flwr.config.private import FIXED, GRADIENTS, UPDATES, form_of
from fedquad_flwr.federation.closed_form import whiten_first_layer
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.private.budget import Budget, divide, whole_noise
from fedquad_flwr.federation.private.fixed_features import FixedFeatures
from fedquad_flwr.federation.private.form import Form
from fedquad_flwr.federation.private.gradients import Gradients
from fedquad_flwr.federation.private.releases import Releases, hides_selection, known_units
from fedquad_flwr.federation.private.updates import Updates
from fedquad_flwr.federation.round import ServerState
from fedquad_flwr.federation.scorer import uncalibrated
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.privacy.accounting import default_delta
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.tensors import Tensors, nest

log = logging.getLogger(__name__)

FORMS: dict[Any, type[Form]] = {FIXED: FixedFeatures, GRADIENTS: Gradients, UPDATES: Updates}
# Shares of the budget. The rounds get what these and the form's own leave.
COUNT_SHARE, PATCHES_SHARE, CENTRES_SHARE, CONFIDENCE_SHARE = 0.01, 0.02, 0.1, 0.03
MOST_CONFIDENCE_NOISE = 0.1  # past it, calibrating would be guessing


class PrivateTraining:
    """`notes` and `kept` are the checkpoint's, and `save` writes that."""

    def __init__(
        self,
        population: Population,
        replica: Replica,
        state: ServerState,
        client_states: ClientStates,
        notes: dict[str, Any],
        kept: Tensors,
        save: Callable[[], None],
    ) -> None:
        self.population, self.state, self.privacy = population, state, population.cfg.privacy
        self.form = FORMS[form_of(population.cfg)](population, replica, state, client_states)
        self.has_head = population.spec.head or isinstance(self.form, FixedFeatures)
        if "budget" not in (own := notes.setdefault("privacy", {})):
            own["budget"] = self._budget()
        self.releases = Releases(population, Budget.from_json(own["budget"]), own, kept, save)
        log.info(
            "private by %s, with %s on %s: epsilon %g at delta %g, of which %.3g is spent",
            self.privacy.unit, form_of(population.cfg), population.spec.backbone,
            self.privacy.epsilon, self.releases.budget.delta, self.releases.spent(),
        )  # fmt: skip

    def play(self) -> dict[str, Any]:
        """One round. Its line has no loss and no count of images, since neither is released."""
        started, number = time.perf_counter(), self.state.round + 1
        if "prepared" not in self.releases.notes:
            if self.population.cfg.model.whiten:
                self._whiten()
            self.form.prepare(self.releases)
            self.releases.notes["prepared"] = True
        self.population.refresh()
        self.form.step(self.releases, number)
        self.state.round = number
        unknown = dict.fromkeys(("images", "client_seconds", "loss", "quadruplet_share"))
        line = {"round": number} | self.releases.line(self.form.statistic, number) | unknown
        return line | {"train_seconds": time.perf_counter() - started}

    def model(self) -> tuple[Replica, Tensor | None]:
        """The model as it is now, and without a head the class centres that it classifies by."""
        model = self.form.model(self.releases)
        if (spec := model.network.spec).head:
            return model, None
        sent, length = nest("weights", model.weights()), len(spec.classes) * spec.embedding
        found = self.releases.ask("centres", length, sent, spec=spec)
        return model, normalize(found.mean.view(len(spec.classes), -1))

    def calibrate(self, model: Replica, centres: Tensor | None) -> dict[str, Any]:
        """The `calibration` entry, from the last sum. The model's spec then says what was spent.

        A private model is about as good on its training images as on others, so those serve.
        """
        found = uncalibrated()
        if "confidence" in self.releases.budget.planned:
            sent = nest("weights", model.weights())
            sent |= {} if centres is None else {"shared/centres": centres}
            gaps = self.releases.ask("confidence", len(TEMPERATURES), sent, spec=model.network.spec)
            found |= {"temperature": _temperature(gaps.mean.numpy())}
            found |= {"source": "training images", "images": int(self.population.sizes.sum())}
        elif self.population.cfg.eval.calibrate:
            log.info("the model is uncalibrated: under this epsilon, that takes more data")
        summary = self.summary()
        spent = {key: summary[key] for key in ("epsilon", "delta", "unit")}
        model.network.spec = replace(model.network.spec, **spent)
        log.info("epsilon spent: %g at delta %g, by %s", *spent.values())
        return found

    def summary(self) -> dict[str, Any]:
        """The `privacy` entry of summary.json."""
        budget, sent = self.releases.budget, self.releases.notes["sent"]
        rounded_up = math.ceil(1e4 * self.releases.spent()) / 1e4
        return {
            "epsilon": min(rounded_up, self.privacy.epsilon or math.inf),
            "delta": budget.delta,
            "unit": self.privacy.unit,
            "form": form_of(self.population.cfg),
            "sums": {
                name: {"noise": how.noise, "rate": how.rate, "count": sent.get(name, 0)}
                for name, (how, _) in budget.planned.items()
            },
        }

    def _budget(self) -> Budget:
        population, cfg, form = self.population, self.population.cfg, self.form
        assert self.privacy.epsilon
        units = known_units(population)
        epsilon, delta = self.privacy.epsilon, self.privacy.delta or default_delta(units)
        if delta * units > 1:
            log.warning("privacy.delta=%g would allow publishing one of the %d units", delta, units)
        whole = whole_noise(epsilon, delta)
        blur = whole * (len(TEMPERATURES) / CONFIDENCE_SHARE) ** 0.5 / units
        wanted = {
            "count": COUNT_SHARE * (self.privacy.unit == "group"),
            "patches": PATCHES_SHARE * cfg.model.whiten,
            "centres": CENTRES_SHARE * (not self.has_head),
            "confidence": CONFIDENCE_SHARE * (cfg.eval.calibrate and blur <= MOST_CONFIDENCE_NOISE),
        }
        shares = {name: (share, 1) for name, share in wanted.items() if share} | form.shares(whole)
        rate = cfg.participation if hides_selection(population) else form.unit_rate()
        return divide(epsilon, delta, shares, form.rounds(), rate)

    def _whiten(self) -> None:
        replica, side = self.form.replica, 9 * self.population.spec.channels + 1
        found = self.releases.ask("patches", side**2)
        products = PATCH_SCALE * found.mean.double().view(side, side)
        products = (products + products.T) / (2 * products[-1, -1].clamp(0.1, 1))
        covariance = products[:-1, :-1] - products[-1, :-1].outer(products[-1, :-1])
        covariance.diagonal().add_(PATCH_SCALE * found.deviation * (2 * side) ** 0.5)  # its blur
        replica.load(self.state.weights | replica.untrained_local)
        whiten_first_layer(replica, covariance, self.population.cfg.seed)
        self.state.weights = replica.weights()


def _temperature(gaps: np.ndarray) -> float:
    """Where the confidence, which falls as the temperature rises, meets the accuracy."""
    # Noise can make the gaps cross zero more than once. Their running sum peaks at the best place.
    place = int(np.argmax(np.concatenate([[0], gaps.cumsum()])))
    if place in (0, len(gaps)):
        return float(TEMPERATURES[min(place, len(gaps) - 1)])
    above, below = gaps[place - 1 : place + 1]
    return float(f"{TEMPERATURES[place - 1] * 2 ** (above / (above - below)):.3g}")
