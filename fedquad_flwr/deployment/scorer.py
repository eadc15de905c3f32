"""A deployment's scores. Its server has no images, so it asks the sites for counts."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fedquad_flwr.client.own_head import OwnHead
from fedquad_flwr.config.limits import MAX_IMAGES
from fedquad_flwr.data.dataset import some
from fedquad_flwr.deployment.population import RemoteClients
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import metrics
from fedquad_flwr.evaluation.calibration import no_confidence_sums
from fedquad_flwr.federation.centres import ask_for_centres
from fedquad_flwr.federation.scorer import Evaluation, Scorer
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.catalogue import CALIBRATION, OWN_HEAD, PERSONAL, SCORING
from fedquad_flwr.queries.declaration import Query
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.tensors import Tensors, nest

log = logging.getLogger(__name__)


class RemoteScorer(Scorer):
    def __init__(self, population: RemoteClients) -> None:
        super().__init__(population.cfg, population.spec.classes)
        self.population, self.registry = population, population.registry
        self._without_centre: list[str] = []

    def evaluate(
        self,
        model: Replica,
        final: bool,
        previous: Tensor | None,
        unseen: Sequence[int] = (),
        centres: Tensor | None = None,
    ) -> Evaluation:
        """The `final` model is also stored at each site."""
        spec, sent = model.network.spec, self._for_everyone(model)
        sites, details = self.registry.sites, dict[str, Any]()
        summary: dict[str, Any] = {"separation": None, "embedding": None}
        if final:
            reserved = sum(site.reserved_images for site in sites)
            measure = partial(self._confidence_sums, spec, sent)
            found = self.calibrate(reserved, bool(self.cfg.eval.calibration_share), unseen, measure)
            summary["calibration"] = found
            details = {"calibration": found, "final": Path(str(self.cfg.output)).name}
        if centres is not None:
            sent["centres"] = centres
        images = {client: site.test_images for client, site in enumerate(sites)}
        scored = self._ask(SCORING, images, sent, details, spec=spec)
        total = scored.sums
        summary = metrics.summarise(total, spec, self.positive, self.cfg.eval.scores) | summary
        summary["sites"] = {}
        for client, site in enumerate(sites):
            said = scored.each.get(client, {})
            summary["sites"][site.name] = {
                "train_images": site.train_images,
                "test_images": site.test_images,
                "accuracy": _accuracy(said),
                "has_model": said.get("stored", False),
            }
            if final and not said.get("stored"):
                log.warning(
                    "site %r lacks the final model: resume the run to send it again", site.name
                )
        analysis = {f"confusion_{'head' if spec.head else 'centres'}": total["confusion"].numpy()}
        return Evaluation(summary, analysis, train_centres=sent.get("centres"))

    @property
    def validates(self) -> bool:
        return any(site.validation_images for site in self.registry.sites)

    def validate(self, model: Replica) -> float | None:
        sent, details, spec = self._for_everyone(model), {"validation": True}, model.network.spec
        images = {
            c: self.registry.sites[c].validation_images for c in self.population.with_images()
        }
        total = self._ask(SCORING, images, sent, details, spec=spec).sums
        return metrics.merit(metrics.summarise(total, spec))

    def score_personal(
        self, model: Replica, weights: Tensors, states: ClientStates, clients: list[int]
    ) -> dict[int, float]:
        """Each site also stores its personal model."""
        images = {client: self.registry.sites[client].test_images for client in clients}
        sent, details = nest("weights", weights), {"final": Path(str(self.cfg.output)).name}
        said = self._ask(PERSONAL, images, sent, details, states=states).each
        return {c: 100 * int(said[c]["right"]) / images[c] for c in sorted(said) if images[c]}

    def own_heads(self, model: Replica, centres: Tensor | None) -> dict[int, OwnHead]:
        """A head that is kept stays at its site, so these hold only counts."""
        sent = nest("weights", model.weights()) | ({} if centres is None else {"centres": centres})
        details = {"final": Path(str(self.cfg.output)).name}
        images = dict.fromkeys(self.population.with_images(), MAX_IMAGES)
        said = self._ask(OWN_HEAD, images, sent, details, spec=model.network.spec).each
        sites = self.registry.sites
        return {
            client: OwnHead(counts)
            for client, counts in sorted(said.items())
            if counts.get("right", 0) <= sites[client].test_images
        }

    def _for_everyone(self, model: Replica) -> Tensors:
        """What a site needs to classify: the weights, and without a head the class centres."""
        self.population.refresh()
        sent = nest("weights", model.weights())
        if self.known_centres is not None:
            sent["centres"] = self.known_centres
        elif not model.network.spec.head:
            sent["centres"], traffic = ask_for_centres(self.population, model)
            self.count(traffic)
            self._check_centres(sent["centres"].isnan().any(1).tolist())
        return sent

    def _check_centres(self, absent: list[bool]) -> None:
        classes = self.population.spec.classes
        names = [name for name, lacks in zip(classes, absent, strict=True) if lacks]
        why = "no site that answered has privacy.min_class_count images"
        if all(absent):
            raise FedQuadError(f"a method without a head needs class centres, but {why} of a class")
        if names and names != self._without_centre:
            log.warning("%s can never be predicted: %s of each", some(names), why)
        self._without_centre = names

    def _confidence_sums(
        self, spec: ModelSpec, sent: Tensors, clients: Sequence[int] | None
    ) -> Tensors:
        """Of the sites' reserved images, and never of `clients`: see `Server._unseen`."""
        if clients is not None:
            return no_confidence_sums()
        # A few validation images may only now be enough to release, beside held-out ones.
        sites = {client: self.registry.sites[client] for client in self.population.with_images()}
        images = {c: site.reserved_images + site.min_class_count for c, site in sites.items()}
        return self._ask(CALIBRATION, images, sent, spec=spec).sums

    def _ask(self, query: Query, *what: Any, **how: Any) -> Exchange:
        """Run an exchange with the sites, and count its bytes."""
        exchange = Exchange(query, self.population, *what, **how).run()
        self.count(exchange.bytes)
        return exchange


def _accuracy(said: dict[str, Any]) -> float | None:
    """A site's own, in percent, if it has answered about any images."""
    return 100 * int(said["right"]) / int(said["tested"]) if said.get("tested") else None
