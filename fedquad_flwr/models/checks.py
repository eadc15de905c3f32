"""A network that would fail, or train to a wrong model, is refused before the first round."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedquad_flwr.config.schema import Config, ServerConfig
from fedquad_flwr.config.stages import stages_of
from fedquad_flwr.data.dataset import some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.global_generator import seeded
from fedquad_flwr.models.groups import changing_tensors, layers, trained_parameters
from fedquad_flwr.models.network import Network, drawn_network
from fedquad_flwr.models.own_backbone import blaming
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.seeds import generator

MOST_READ_OUT = 8192  # features: each client sends half of a square with this side


def check_network(
    spec: ModelSpec,
    cfg: Config,
    bf16: bool,
    with_modules: Callable[[Network], Network],
    reports: bool = False,
) -> None:
    """For the user's own backbone and for parameter groups. Our own settings need none of it.

    `with_modules` adds the terms' modules to a network. A method that `reports` statistics for
    the server to merge need share no parameter.
    """
    if not (spec.own_backbone or spec.local_layers or spec.frozen_layers or "stages" in cfg.method):
        return
    network = drawn_network(spec, generator(0, "trial"), pretrained=False)
    _check_groups(with_modules(network), cfg, reports)
    _check_stages(network, cfg)
    network.terms.clear()
    if not spec.own_backbone:
        return
    if cfg.model.readout != "none" and network.embedding.in_features > MOST_READ_OUT:
        raise FedQuadError(
            f"model.readout takes up to {MOST_READ_OUT:,} features, and {spec.backbone} returns "
            f"{network.embedding.in_features:,}: pool them, or set model.readout=none"
        )
    norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm1d)]
    if cfg.local.batch_size == 1 and any(each.training for each in norms):
        raise FedQuadError(f"{spec.backbone} has a BatchNorm1d, which needs local.batch_size > 1")
    _try_out(network, bf16)


def _check_groups(network: Network, cfg: Config, reports: bool) -> None:
    spec, frozen = network.spec, network.frozen_modules()
    for group, patterns in {"local": spec.local_layers, "frozen": spec.frozen_layers}.items():
        for pattern in patterns:
            found = layers(network, [pattern])
            if not any(each.state_dict() for each in found):
                names = [
                    name for name, each in network.named_modules() if name and each.state_dict()
                ]
                raise FedQuadError(
                    f"method.parameters.{group}: {pattern!r} fits no layer with weights. With "
                    f"model.backbone={spec.backbone} they are {some(names)}"
                )
            if group == "local" and not changing_tensors(network, found, frozen)[1]:
                raise FedQuadError(f"method.parameters.local: all that {pattern!r} fits is frozen")
    shared, local = network.changing_tensors()
    if local and not spec.head:
        raise FedQuadError("method.parameters.local needs a method with a head")
    if not any(isinstance(each, nn.Parameter) for each in shared.values()):
        idle = {
            "transforms": cfg.transforms,
            "server": cfg.server != ServerConfig(),
            "faults.poisoned": cfg.faults.poisoned,
        }
        typed = [key for key, value in idle.items() if value]
        if not reports or typed:
            so = f", so {typed[0]} would have no effect" if reports else ""
            raise FedQuadError(f"method.parameters leaves no parameter to share{so}")
    if cfg.model.whiten and "backbone.conv1.weight" not in shared:
        raise FedQuadError("model.whiten=true needs a shared first layer: see method.parameters")
    solved = {name for name in network.predicting_tensors() if not name.startswith("backbone.")}
    if cfg.model.readout != "none" and solved - shared.keys() - local.keys():
        raise FedQuadError("model.readout replaces the layers that method.parameters.frozen names")


def _check_stages(network: Network, cfg: Config) -> None:
    for stage in stages_of(cfg.method):
        key = f"method.stages.{stage.name}"
        for pattern in (*(stage.only or ()), *(stage.fixed or ())):
            if not layers(network, [pattern]):
                raise FedQuadError(f"{key}: {pattern!r} fits no layer")
        if not trained_parameters(network, stage.only, stage.fixed):
            raise FedQuadError(f"{key} leaves no parameter to train")
        if stage.model != "shared" and not network.spec.head:
            raise FedQuadError(f"{key}: a personal model needs a method with a head")


def _try_out(network: Network, bf16: bool) -> None:
    """Use the network as a run would, twice over, and see that it gives the same."""
    spec, name = network.spec, network.spec.backbone
    shape = (3, spec.size, spec.size, spec.channels)
    pixels = torch.from_numpy(generator(0, "trial").integers(256, size=shape, dtype="uint8"))
    with blaming(name, "can't be copied, or load its own state_dict"):
        replica = Replica(copy.deepcopy(network))
        rebuilt = drawn_network(spec, generator(1, "trial"), pretrained=False)
        rebuilt.load_state_dict(network.state_dict())
    start = replica.weights() | replica.untrained_local

    @torch.no_grad()
    def score(model: Network, images: Tensor = pixels) -> Tensor:
        with blaming(name, f"fails on a batch of {len(images)}"), seeded(generator(0, "trial")):
            before, rows = torch.get_rng_state(), model.eval()(images)
            if not before.equal(torch.get_rng_state()):
                raise FedQuadError(
                    f"the backbone {name} draws random numbers in evaluation mode, so no score "
                    "would repeat: use nn.Dropout, or pass training=self.training"
                )
            if rows.shape != (len(images), spec.embedding):
                raise ValueError("it returns no row for each image; squeeze() can do that")
        return rows

    def score_and_train() -> Tensor:
        replica.load(start)
        scored = score(replica.network)
        with blaming(name, "fails in training"), seeded(generator(0, "trial")):
            trained = replica.network.train()(pixels)
            if trained.requires_grad:
                replica.differentiate(trained.sum())
        return torch.cat([scored, trained.detach()])

    score(network, pixels[:1])
    first, second = (score_and_train() for _ in range(2))
    if not _close(first, second):
        raise FedQuadError(
            f"the backbone {name} gives other features for the same weights, images and seed: "
            "draw random numbers with PyTorch, and keep state in buffers that change in place"
        )
    if not _close(first[: len(pixels)], score(rebuilt)):
        raise FedQuadError(
            f"the backbone {name} has random values outside its state_dict, which a model file "
            "would lose: keep them with register_buffer"
        )
    if bf16:
        replica.network.bf16 = True
        fault = "fails in bf16: set runtime.precision=fp32"
        with blaming(name, fault), seeded(generator(0, "trial")):
            replica.network.train()(pixels)


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)
