"""How a round uses the run's aggregator, and what is refused for it at the start."""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.memory import GB, room
from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.aggregators import Aggregator, Mean, Median, build_aggregator
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.methods.term import overrides
from fedquad_flwr.participation import select
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.sums import LIMIT
from fedquad_flwr.tensors import Tensors, size_in_bytes, under

log = logging.getLogger(__name__)

JOINED = ("parameters", "buffers")  # in a row that an aggregator gets
COPIES = 3  # of an update at the server: as it came, as a row, and a term's report of its size


def aggregate(aggregator: Aggregator, exchange: Exchange, received: Tensors) -> Tensors | None:
    """The clients' weights as one. None if too few have delivered, and the model is to stay."""
    mean = under("weights", exchange.mean)
    if type(aggregator) is Mean:  # which the exchange has summed, exactly
        return mean
    where = f"{exchange.occasion}: aggregator={exchange.task.cfg.aggregator}"
    delivered = sorted(exchange.images.keys() - exchange.missing.keys())
    try:
        aggregator.check(len(delivered))
    except ValueError as error:
        log.warning("%s skips these %d updates: %s", where, len(delivered), error)
        return None
    if aggregator.mergeable:
        trained, images = [mean], [exchange.sum.images]
    else:
        trained = [under("weights", exchange.updates[client]) for client in delivered]
        images = [exchange.images[client] for client in delivered]
    start, size = torch.cat([received[kind] for kind in JOINED]), len(received["parameters"])
    rows = torch.cat([each[kind] for each in trained for kind in JOINED]).view(len(trained), -1)
    scale = _scale_of_buffers(rows.sub_(start)[:, :size], rows[:, size:])
    rows[:, size:] *= scale
    update = aggregator.aggregate(rows, torch.tensor(images))
    if not isinstance(update, Tensor) or update.shape != start.shape:
        raise FedQuadError(f"{where} must return a tensor of shape ({len(start)},)")
    if not (update.abs() < LIMIT).all():
        raise FedQuadError(f"{where} diverged: its result is not finite, or above 2^25")
    buffers = received["buffers"] + update[size:].float() / scale
    # Statistics stay within what the clients measured, so no rule can make a variance negative.
    measured = torch.stack([each["buffers"] for each in trained])
    # Counters are in no row: differences in step counts would outweigh all else in a distance.
    counters = torch.stack([each["counters"] for each in trained])
    return {
        "parameters": received["parameters"] + update[:size].float(),
        "buffers": buffers.clamp(measured.amin(0), measured.amax(0)),
        "counters": Median().aggregate(counters, torch.tensor(images)),
    }


def _scale_of_buffers(parameters: Tensor, buffers: Tensor) -> float:
    """What makes a typical client's change of buffers no longer than that of its parameters.

    BatchNorm's variances move far more than weights do, and would hide bad weights from any rule
    that measures lengths. A power of two changes no bit of what the other rules give.
    """
    wanted, found = (float(each.norm(dim=1).median()) for each in (parameters, buffers))
    return 2.0 ** math.floor(math.log2(wanted / found)) if 0 < wanted < found else 1.0


def check_round_size(cfg: Config, sizes: np.ndarray, weights: Tensors) -> None:
    """Refuse rounds that the aggregator cannot work with, or whose updates would not fit."""
    aggregator, clients = build_aggregator(cfg), len(select(cfg, sizes, 1))
    where = f"aggregator={cfg.aggregator} cannot take {clients:,} clients a round"
    try:
        aggregator.check(clients)
    except ValueError as error:
        raise FedQuadError(f"{where}: {error}") from error
    each, free = COPIES * size_in_bytes(weights), room(cfg, torch.device("cpu"))
    if not aggregator.mergeable and clients * each > free:
        raise FedQuadError(
            f"{where}: holding their updates needs about {clients * each / GB:.1f} GB, and there "
            f"is room for those of {int(free / each):,}. Lower participation, or allow more with "
            "runtime.memory=GB"
        )


def check_no_way_around(cfg: Config) -> None:
    """For real sites, where a bad client may send anything: plain sums must not reach the model."""
    if not build_aggregator(cfg).robust:
        return
    terms = dict(zip(cfg.method["terms"], build_terms(cfg.method), strict=True))
    sums = {
        "the whitening (set model.whiten=false)": cfg.model.whiten,
        "the read-out (set model.readout=none)": cfg.model.readout != "none",
        "the class centres (choose a method with cross-entropy)": not any(
            term.needs_head for term in terms.values()
        ),
    } | {
        f"what method.terms.{name} shares": any(
            overrides(term, x) for x in ("merge", "server_step")
        )
        for name, term in terms.items()
    }
    if ways := [way for way, is_used in sums.items() if is_used]:
        raise FedQuadError(
            f"aggregator={cfg.aggregator} guards only the weights, and a real site could still "
            f"spoil the model through {' and '.join(ways)}"
        )
