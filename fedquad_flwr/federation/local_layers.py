"""A whole model, from a run in which each client keeps some layers to itself."""

from dataclasses import replace

from fedquad_flwr.federation.model import initial_replica
from fedquad_flwr.federation.population import Population
from fedquad_flwr.federation.round import STATE_BYTES
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.catalogue import LOCAL_LAYERS
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.messages import BadReply, Task
from fedquad_flwr.queries.recipients import ClientStates
from fedquad_flwr.tensors import Tensors, size_in_bytes


def with_mean_local_layers(
    population: Population,
    round_: int,
    model: Replica,
    weights: Tensors,
    states: ClientStates,
    clients: list[int],
) -> tuple[Replica, dict[str, int]]:
    """The shared `weights` under the mean of these clients' local layers, and the bytes sent.

    What it returns has no local layers, so it is scored and stored as any other model is.
    """

    def check(task: Task, update: Tensors) -> None:
        if any(update[kind].shape != each.shape for kind, each in model.untrained_local.items()):
            raise BadReply("its local layers have the wrong shape")

    shapes = {f"update/{kind}": tuple(t.shape) for kind, t in model.untrained_local.items()}
    exchange = Exchange(
        LOCAL_LAYERS, population, population.images(clients), round=round_, states=states,
        check=check, shapes=shapes,
        group_size=max(1, STATE_BYTES // size_in_bytes(weights | model.untrained_local)),
    )  # fmt: skip
    # Only rounds=0, which asks for the untrained network, has no clients.
    local = exchange.run().mean if clients else model.untrained_local
    return whole_model(population, model, weights | local), exchange.bytes


def whole_model(population: Population, model: Replica, weights: Tensors) -> Replica:
    """A new replica with these shared and local weights, all of which count as shared in it."""
    model.load(weights)
    spec, network = replace(population.spec, local_layers=()), model.network
    cfg = population.cfg
    whole = initial_replica(spec, cfg.seed, model.device.type, network.bf16, cfg.method)
    whole.network.load_state_dict(network.state_dict())
    whole.network.cache = network.cache
    return whole
