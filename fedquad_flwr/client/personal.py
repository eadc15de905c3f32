"""A client's personal model: the shared one, under whatever the client has of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedquad_flwr.methods.term import PERSONAL
from fedquad_flwr.models.replica import LOCAL, Replica
from fedquad_flwr.tensors import Tensors, nest, under


def personal_weights(weights: Tensors, state: Tensors) -> Tensors:
    """The shared `weights` under the client's local layers, or else its whole model."""
    return weights | {kind: state[kind] for kind in LOCAL if kind in state} | under(PERSONAL, state)


@contextmanager
def personal_model(replica: Replica, state: Tensors) -> Iterator[None]:
    """Meanwhile, the replica is the model in `state`. A client's first is a copy of the replica."""
    shared = replica.all_weights()
    replica.load(shared | under(PERSONAL, state))
    yield
    state.update(nest(PERSONAL, replica.all_weights()))
    replica.load(shared)
