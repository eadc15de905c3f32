"""Every step that decides a run's model, from whitening to the final classifier."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fedquad_flwr.client.encoding import Decoder
from fedquad_flwr.client.own_head import OwnHead
from fedquad_flwr.client.transforms import build_transforms
from fedquad_flwr.data.splits.validation_images import check_patience
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import with_calibration
from fedquad_flwr.evaluation.personal import personal_summary
from fedquad_flwr.federation.aggregation import check_round_size
from fedquad_flwr.federation.centres import ask_for_centres, head_keeps_centres
from fedquad_flwr.federation.closed_form import whiten, with_read_out
from fedquad_flwr.federation.earlier import EarlierModel
from fedquad_flwr.federation.final_steps import finished, personal_scores
from fedquad_flwr.federation.local_layers import with_mean_local_layers
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.private.training import PrivateTraining
from fedquad_flwr.federation.round import ServerState, play_round
from fedquad_flwr.federation.scorer import Evaluation, Scorer
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.tensors import Tensors, nest, under

log = logging.getLogger(__name__)


@dataclass
class FinalModel:
    network: Network
    evaluation: Evaluation
    traffic: dict[str, int]  # bytes of the exchanges after the last round
    centres: Tensor | None  # of the classes; a network without a head classifies by them
    own_heads: dict[str, OwnHead] = field(default_factory=dict)  # by site


@dataclass
class Server:
    """It changes `state`, `client_states`, `notes` and `kept` in place: a checkpoint holds them."""

    population: Population
    scorer: Scorer
    replica: Replica  # the server's own model, which comes with the initial weights
    state: ServerState = field(default_factory=lambda: ServerState({}))
    client_states: ClientStates = field(default_factory=dict[int, Tensors])
    notes: dict[str, Any] = field(default_factory=dict)  # plain values
    kept: Tensors = field(default_factory=dict)  # such as the best round's weights
    earlier: EarlierModel | None = None  # the model of `model.init`
    save: Callable[[], None] = lambda: None  # writes the checkpoint

    def __post_init__(self) -> None:
        if self.earlier:
            self.population.inherited = self.earlier.load_into(self.replica)
        elif self.population.cfg.model.init:
            raise FedQuadError("model.init needs a run with a folder, as `fedquad train` makes")
        check_patience(self.population.cfg, self.scorer.validates)
        self.initial = self.replica.weights()
        self.state.weights = self.state.weights or self.initial
        self._whole: dict[int, tuple[Replica, dict[str, int]]] = {}  # of one round, by its number
        self.scorer.traffic = self.notes.setdefault("scoring_bytes", {})
        if not self.state.round:
            cfg = self.population.cfg
            check_round_size(cfg, self.population.sizes, self.initial)
            if chain := build_transforms(cfg):
                Decoder(chain, self.initial["parameters"])  # which refuses one that cannot work
        self.private: PrivateTraining | None = None
        if self.population.cfg.privacy.epsilon is not None:
            held = self.state, self.client_states, self.notes, self.kept
            self.private = PrivateTraining(self.population, self.replica, *held, self.save)

    @property
    def done(self) -> bool:
        """All the rounds are played, or early stopping has run out of patience."""
        cfg = self.population.cfg
        stopped = self.notes.get("waited", 0) >= (cfg.eval.patience or math.inf)
        return stopped or self.state.round >= cfg.rounds

    @property
    def evaluation_due(self) -> bool:
        """Whether the round that was just played is one to score."""
        return self._is_scored(self.state.round)

    def play(self) -> dict[str, Any]:
        """One round. Returns its line of metrics."""
        if self.private:
            return self.private.play()
        population, state, notes = self.population, self.state, self.notes
        if population.cfg.model.whiten and not state.round:
            self.replica.load(state.weights | self.replica.untrained_local)
            notes["whitening_bytes"] = whiten(population, self.replica)
            state.weights = self.replica.weights()
        population.refresh()
        measure = population.cfg.eval.local_models and self._is_scored(state.round + 1)
        line = play_round(population, state, self.client_states, measure)
        notes["trained"] = sorted({*notes.get("trained", []), *line["clients"]})
        if population.spec.local_layers and line["clients"]:
            notes["latest"] = line["clients"]  # whose local layers fit the shared ones best
        return line

    def model(self, weights: Tensors) -> Replica:
        """The server's model with these weights, until the next call.

        If the method has local layers, the first call after a round asks the clients for theirs.
        """
        if self.private:
            model, self.scorer.known_centres = self.private.model()
            return model
        if not self.population.spec.local_layers:
            self.replica.load(weights)
            return self.replica
        if self.state.round not in self._whole:
            round_, latest = self.state.round, self.notes.get("latest", [])
            given = (self.population, round_, self.replica, weights, self.client_states, latest)
            self._whole = {round_: with_mean_local_layers(*given)}
        return self._whole[self.state.round][0]

    def evaluate(self) -> Evaluation:
        """The current model's scores on the test images."""
        found = self.scorer.evaluate(
            self.model(self.state.weights), False, self.kept.get("centres")
        )
        if found.test_centres is not None:
            self.kept["centres"] = found.test_centres
        return found

    def validate(self) -> float | None:
        """The score on the validation images. Early stopping keeps the best weights so far."""
        state, notes = self.state, self.notes
        merit = self.scorer.validate(self.model(state.weights))
        notes["waited"] = notes.get("waited", 0) + 1
        if self.population.cfg.eval.patience:
            if merit is None:
                raise FedQuadError(
                    "eval.patience needs a label with enough validation images that have it and "
                    "that lack it: raise eval.validation"
                )
            if merit > notes.get("best", -1):
                notes |= {"best": merit, "best_round": state.round, "waited": 0}
                self.kept |= nest("best", state.weights)
        return merit

    def final_model(self) -> FinalModel:
        """From the best round under early stopping, else the last. Real sites get their copy."""
        chosen = self.model(under("best", self.kept) or self.state.weights)
        model, centres, traffic = self._classifier(chosen)
        # A solved classifier has an embedding of its own, in which nothing has moved.
        previous = self.kept.get("centres") if model is chosen else None
        evaluation = self.scorer.evaluate(model, True, previous, self._unseen(), centres)
        if self.scorer.validates and model is not chosen:
            evaluation.summary["validation"] = self.scorer.validate(model)
        network = copy.deepcopy(model.network)  # before personal models are loaded over it
        if self.population.cfg.personalised:
            self._add_personal_scores(evaluation.summary)
        if self.population.spec.local_layers and not self.private:
            traffic = dict(Counter(traffic) + Counter(self._whole[self.state.round][1]))
        network.spec = with_calibration(network.spec, evaluation.summary["calibration"])
        centres = centres if network.spec.head else evaluation.train_centres
        if not self.population.cfg.data.labelled:  # hidden labels have served only to score it
            centres = None
        final = FinalModel(network, evaluation, traffic, centres)
        if self.population.cfg.eval.personal and "personal_accuracy" not in evaluation.summary:
            self._add_shared_scores(final)
        if self.population.cfg.model.own_heads:
            found = self.scorer.own_heads(model, final.centres)
            final.own_heads = {self.population.key(client): each for client, each in found.items()}
        return final

    def _classifier(self, chosen: Replica) -> tuple[Replica, Tensor | None, dict[str, int]]:
        """The model under its final classifier, its class centres, and the bytes sent for that."""
        if self.private:
            centres = self.scorer.known_centres
            self.scorer.known_calibration = self.private.calibrate(chosen, centres)
            return chosen, centres, self.private.releases.notes["bytes"]
        trained = self.notes.get("trained", [])
        model, centres, traffic = with_read_out(self.population, chosen, trained)
        if model is chosen:
            model, traffic = finished(self.population, chosen, trained)
        if self.earlier and not self.state.round:
            model = self.earlier.unchanged(chosen, self.population.cfg.seed)
            self.scorer.known_calibration = self.earlier.calibration(model.network.spec.target)
        if centres is None and head_keeps_centres(model.network.spec):
            centres = self.scorer.own_centres(model)
            if centres is None:
                centres, sent = ask_for_centres(self.population, model)
                self.scorer.count(sent)
        return model, centres, traffic

    def _add_personal_scores(self, summary: dict[str, Any]) -> None:
        trained = self.notes.get("trained", [])
        if self.private:  # which keeps no list of them
            everyone = self.population.with_images()
            trained = [client for client in everyone if self.client_states.get(client)] or everyone
        given = self.replica, self.state.weights, self.client_states, trained
        found = personal_scores(self.population, self.scorer, *given)
        by_name = {self.population.key(client): each for client, each in found.items()}
        for name, row in summary.get("sites", {}).items():
            row["personal_accuracy"] = by_name.get(name)
        _add_by_client(summary, found.values(), "personal models")

    def _add_shared_scores(self, final: FinalModel) -> None:
        """For the clients that would have personal models, so that the two can be compared."""
        clients = self.notes.get("trained") or self.population.with_images()
        summary, key = final.evaluation.summary, self.population.key
        found = self.scorer.score_by_client(final.network, final.centres, clients)
        if found is None:  # real sites have just scored it
            found = {c: summary["sites"].get(key(c), {}).get("accuracy") for c in clients}
        _add_by_client(summary, found.values(), "the shared model")

    def _unseen(self) -> list[int]:
        """The clients that never trained, if their images may calibrate the model.

        Real sites that never trained are too few to open a sum. Any client may have trained an
        earlier model, and a checkpoint of format 1 may not know who has trained.
        """
        unknown = self.earlier or (self.state.round and "trained" not in self.notes)
        if self.population.like_sites or unknown:
            return []
        return np.setdiff1d(
            np.flatnonzero(self.population.sizes), self.notes.get("trained", [])
        ).tolist()

    def _is_scored(self, round_: int) -> bool:
        cfg = self.population.cfg
        # Local layers stay local until the end, and so do a private run's class centres.
        at_end = self.population.spec.local_layers or (self.private and not self.private.has_head)
        every = 0 if at_end else cfg.eval.every
        return round_ == cfg.rounds or (every > 0 and round_ % every == 0)


def _add_by_client(summary: dict[str, Any], accuracies: Iterable[float | None], of: str) -> None:
    summary |= (found := personal_summary(accuracies))
    if found["personal_clients"]:
        log.info(
            "%s: %.2f%% on the clients' own test images, and %.2f%% for the worst tenth",
            of, found["personal_accuracy"], found["personal_worst_tenth"],
        )  # fmt: skip
