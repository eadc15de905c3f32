"""`model.init`: an earlier model's weights, fitted to this run's classes and method."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from fedquad_flwr.data.dataset import canonical, some, sorted_names
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.calibration import FITTED
from fedquad_flwr.federation.model import initial_replica
from fedquad_flwr.models.closed_form import NEVER
from fedquad_flwr.models.inherited import packed
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlierModel:
    spec: ModelSpec
    tensors: Tensors  # as in its model file

    @property
    def _rows(self) -> dict[str, int]:
        """By name, the classes that it was trained on. An enrolled class has no weights."""
        trained = self.spec.classes[: self.spec.trained_classes]
        return {canonical(name): row for row, name in enumerate(trained)}

    def calibration(self, target: str) -> dict[str, Any] | None:
        """The `calibration` entry of a run of no rounds, if that keeps the earlier classifier."""
        if target != self.spec.target:
            return None
        found = {name: getattr(self.spec, name) for name in FITTED} | {"images": 0}
        return found | {"source": "the earlier model" if self.spec.temperature else None}

    def continued(self, spec: ModelSpec, unseen_classes: tuple[str, ...] = ()) -> ModelSpec:
        """A new run's spec, changed to prepare images as the earlier model's weights expect."""
        old = self.spec
        if spec.channels != old.channels:
            raise FedQuadError(f"model.init takes {old.channels} channels, not {spec.channels}")
        if known := sorted_names(set(unseen_classes).intersection(map(canonical, old.classes))):
            raise FedQuadError(f"data.unseen_classes: the model of model.init knows {some(known)}")
        side = old.backbone_size if spec.size == old.size else spec.backbone_size
        # A run on 8-bit images has no range of its own, and its model may yet meet deeper ones.
        range_ = (old.range or ()) if spec.range == () else spec.range
        return replace(spec, mean=old.mean, std=old.std, backbone_size=side, range=range_)

    def load_into(self, replica: Replica) -> Tensors:
        """Give an untrained replica the earlier weights. Returns what each task must then hold.

        Solved layers are no start for gradient descent, so training begins those afresh.
        """
        network = replica.network
        self._describe_classes(network.spec.classes)
        parts = ("backbone.",) if self.spec.solved_embedding else ("backbone.", "embedding.")
        tensors = self._fitted(network, parts)
        if network.head is not None and self.spec.readout == "none":
            tensors |= self._head(network.spec, to_train=True)
        for_clients = packed(network, tensors)
        network.load_state_dict(tensors, strict=False)
        replica.untrained_local = replica.local_weights(replica.device)
        return for_clients

    def unchanged(self, like: Replica, seed: int) -> Replica:
        """The earlier model with the classes of `like`: the final model of a run of no rounds."""
        if self.spec.enrolled:
            raise FedQuadError(
                "model.init has enrolled classes, which its head learns only in a round or more. "
                "`fedquad evaluate` scores it as it is"
            )
        spec = replace(
            like.network.spec, embedding=self.spec.embedding, readout=self.spec.readout, head=True,
            local_layers=(), frozen_layers=(), term_modules=False,
            unit_length=self.spec.unit_length,
        )  # fmt: skip
        model = initial_replica(spec, seed, like.device.type, like.network.bf16)
        tensors = self._fitted(model.network, ("backbone.", "embedding."))
        tensors |= self._head(spec, to_train=False)
        model.network.load_state_dict(tensors, strict=False)
        model.network.cache = like.network.cache
        return model

    def _fitted(self, network: Network, parts: tuple[str, ...]) -> Tensors:
        """The earlier tensors whose names begin with one of `parts`. They must be the network's."""
        found, own = (
            {name: tensor for name, tensor in each.items() if name.startswith(parts)}
            for each in (self.tensors, network.state_dict())
        )
        for name in sorted(found.keys() | own.keys()):
            if name not in found or name not in own or found[name].shape != own[name].shape:
                spec, size = network.spec, self.spec.size
                raise FedQuadError(
                    f"model.init: the earlier model's layers don't fit {spec.backbone} at {name!r}"
                    + (f": leave data.size out, to have its {size}" if spec.size != size else "")
                )
        return found

    def _head(self, spec: ModelSpec, to_train: bool) -> Tensors:
        """A head for `spec`, with the earlier model's row for each class of the same name.

        The other rows are 0: the seed's random ones may be those that other classes began with.
        Unless the head is `to_train`, their classes are never predicted.
        """
        if self.spec.target != spec.target:  # the earlier logits would mean something else
            return {}
        if self.spec.head:
            old_weight, old_bias = self.tensors["head.weight"], self.tensors["head.bias"]
        elif (centres := self.tensors.get("centres")) is not None:
            # The nearest centre c has the largest 2 c.x - |c|².
            old_weight = 2 * centres.nan_to_num()
            old_bias = (-centres.square().sum(1)).nan_to_num(NEVER)
        else:
            return {}
        weight, bias = (
            each.new_zeros(len(spec.classes), *each.shape[1:]) for each in (old_weight, old_bias)
        )
        places = self._rows
        for row, name in enumerate(spec.classes):
            old = places.get(name)
            if old is not None and old_bias[old] != NEVER:
                weight[row], bias[row] = old_weight[old], old_bias[old]
            elif not to_train:
                bias[row] = NEVER
        return {"head.weight": weight, "head.bias": bias}

    def _describe_classes(self, classes: tuple[str, ...]) -> None:
        old, now = self._rows, set(classes)
        if new := [name for name in classes if name not in old]:
            log.info("model.init: these classes are new: %s", some(new))
        if absent := [name for name in old if name not in now]:
            log.warning(
                "model.init: the data lacks these classes, so the new model won't predict them: %s",
                some(absent),
            )
