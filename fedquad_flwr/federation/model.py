"""The model that a run begins with."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedquad_flwr.client.device import choose_precision
from fedquad_flwr.config.private import FIXED, form_of
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import normalisation, some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.methods.build import (
    build_terms,
    check_last_step,
    check_several_labels,
    with_modules,
)
from fedquad_flwr.methods.term import overrides
from fedquad_flwr.methods.unlabelled import check_unlabelled
from fedquad_flwr.models.backbones import (
    feature_count,
    find_weights,
    fitted_size,
    pretrained_normalisation,
)
from fedquad_flwr.models.checks import check_network
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec


def model_spec(
    cfg: Config,
    classes: tuple[str, ...],
    size: int,
    channels: int,
    moments: np.ndarray | None,
    range_: tuple[float, ...] | None,
    target: str = "one",
) -> ModelSpec:
    """Refuses a network that can't be trained so. Without `moments`, that is all it is good for."""
    if target == "several":
        check_several_labels(cfg.method)
    elif len(classes) < 2:
        raise FedQuadError(f"training needs two classes or more, and the data has {some(classes)}")
    terms = build_terms(cfg.method)
    check_unlabelled(cfg, terms)
    model, head = cfg.model, any(term.needs_head for term in terms)
    if cfg.privacy.epsilon is not None:  # the pixels' exact mean would reach the model
        moments = None
    usual = ((128.0,) * channels, (64.0,) * channels) if moments is None else normalisation(moments)
    mean, std = pretrained_normalisation(model.backbone, channels) or usual
    spec = ModelSpec(
        model.backbone,
        model.embedding or 1,
        head,
        model.frozen and not model.tuned_blocks,
        classes,
        size,
        channels,
        mean,
        std,
        range=range_,
        target=target,
        windows=cfg.data.own_windows,
        backbone_size=None if cfg.data.rules == 1 else fitted_size(model.backbone, size, channels),
        local_layers=cfg.layers("local"),
        frozen_layers=cfg.layers("frozen"),
        weights=find_weights(model.backbone, model.weights),
        tuned_blocks=model.tuned_blocks,
        unit_length=model.unit_length or form_of(cfg) == FIXED,
        identity_embedding=model.embedding == 0,
        term_modules=any(overrides(term, "build") for term in terms),
    )
    if model.embedding == 0 and spec.frozen and not head:
        raise FedQuadError("model.embedding=0 leaves a frozen backbone without a head no layer")
    if not model.embedding:
        spec = replace(spec, embedding=feature_count(spec))
    bf16 = choose_precision(cfg.runtime.precision, "cpu") == "bf16"
    check_last_step(cfg.method, model.readout)
    reports = any(overrides(term, "merge") for term in terms)
    modules = partial(with_modules, method=cfg.method, seed=cfg.seed)
    check_network(spec, cfg, bf16, modules, reports)
    return spec


def initial_replica(
    spec: ModelSpec,
    seed: int,
    device: str = "cpu",
    bf16: bool = False,
    method: dict[str, Any] | None = None,
) -> Replica:
    """One whose weights travel needs the `method`, for its terms' modules."""
    network = initial_network(spec, seed)
    return Replica(with_modules(network, method, seed) if method else network, device, bf16)
