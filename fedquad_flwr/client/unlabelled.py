"""What a client trains on, where the method can use images that have no label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.data.labels import NO_LABEL
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.methods.term import Term, overrides
from fedquad_flwr.methods.unlabelled import reads_labels, waits_for_guesses
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.tensors import Tensors


class Chosen(NamedTuple):
    """A visit's images."""

    rows: np.ndarray  # of the store
    labels: np.ndarray
    guessed: int = 0  # how many, the last ones, have a label that a term has guessed


def with_unlabelled(
    store: ImageStore, labelled: np.ndarray, unlabelled: np.ndarray, terms: list[Term]
) -> Chosen:
    """All these rows, with NO_LABEL for those whose label the terms can't or won't read."""
    rows = np.concatenate([labelled, unlabelled])
    if not reads_labels(terms):  # sorted, so that it makes no difference which have one
        return Chosen(np.sort(rows), np.full(len(rows), NO_LABEL))
    if not len(unlabelled):
        return Chosen(labelled, store.labels[labelled])
    return Chosen(rows, np.append(store.labels[labelled], np.full(len(unlabelled), NO_LABEL)))


def with_guesses(
    store: ImageStore,
    labelled: np.ndarray,
    unlabelled: np.ndarray,
    terms: list[Term],
    replica: Replica,
    shared: Tensors,
    rounds: int,
) -> Chosen:
    """The labelled rows, then those of the others that a term gives a label."""
    labels = store.labels[labelled]
    if not len(unlabelled) or waits_for_guesses(terms, shared, rounds):
        return Chosen(labelled, labels)

    @torch.no_grad()
    def logits_under(weights: Tensors) -> Tensor:
        replica.load(weights)
        assert replica.network.head
        return replica.network.head(embed(replica.network, store.pixels, unlabelled)).cpu()

    [term] = (term for term in terms if overrides(term, "guess"))
    found = term.guess(logits_under, torch.from_numpy(labels), shared).numpy()
    kept = found != NO_LABEL
    rows = np.append(labelled, unlabelled[kept])
    return Chosen(rows, np.append(labels, found[kept]), int(kept.sum()))
