"""Any loss and miner of pytorch-metric-learning, as a term.

A real site gets these settings from the server. So a name is only ever looked up among that
library's own classes, and a setting is a plain value or another such class.
"""

import inspect
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedquad_flwr.methods.term import Step, Term, Visit
from fedquad_flwr.models.network import Network
from fedquad_flwr.tensors import Tensors

LIBRARY = "pytorch_metric_learning"
KINDS = ("losses", "miners", "distances", "reducers", "regularizers")
LARGEST = 4096  # whole number in a setting, since some are the sizes of tensors


@dataclass
class MetricLearning(Term):
    """The loss `criterion`, on what `miner` picks from the batch.

    In their settings, `{type: NAME, ...}` stands for a distance, reducer, regulariser or inner
    loss. The loss's parameters are trained and averaged with the network. All else in it, such as
    a memory of embeddings, lasts for one visit and never leaves the client.
    """

    criterion: str
    criterion_settings: dict[str, Any] = field(default_factory=dict)
    miner: str | None = None
    miner_settings: dict[str, Any] = field(default_factory=dict)
    draws_numbers = True

    def __post_init__(self) -> None:
        _find(self.criterion, "losses")
        if self.miner is not None:
            _find(self.miner, "miners")
        elif self.miner_settings:
            raise ValueError("it has settings for a miner, but no miner")

    def build(self, network: Network) -> nn.Module:
        """A trial on a made-up batch shows at the start what the library would refuse."""
        classes, width = len(network.spec.classes), network.spec.embedding
        try:
            self._make(classes, width)
            self._value(torch.randn(7, width), torch.tensor([0, 0, 0, 0, 1, 1, 2]) % classes, {})
        except Exception as error:
            pair = " with ".join(filter(None, (self.criterion, self.miner)))
            raise ValueError(f"{pair} fails: {str(error) or type(error).__name__}") from error
        return _Parameters(list(self._criterion.parameters()), classes, width)

    def begin(self, visit: Visit) -> None:
        self._make(*self.module.sizes)
        for part in filter(None, (self._criterion, self._miner)):
            part.to(visit.labels.device)
        self._names = [name for name, _ in self._criterion.named_parameters()]

    def loss(self, step: Step) -> Tensor:
        # Copies, since a loss may move its parameters out of the model's flat vector.
        trained = {name: each.clone() for name, each in zip(self._names, self.module, strict=True)}
        value = self._value(step.embeddings, step.labels, trained)
        for part in self._criterion.modules():  # it may keep a piece of this step's graph
            kept = {name: x for name, x in vars(part).items() if isinstance(x, Tensor)}
            vars(part).update({name: x.detach() for name, x in kept.items()})
        # With nothing to compare, a few of the losses give a zero that has no gradient.
        return value + 0 * step.embeddings.sum()

    def _value(self, embeddings: Tensor, labels: Tensor, parameters: Tensors) -> Tensor:
        mined = [self._miner(embeddings, labels)] if self._miner else []
        return functional_call(self._criterion, parameters, (embeddings, labels, *mined)).reshape(
            ()
        )

    def _make(self, classes: int, width: int) -> None:
        sizes = {"num_classes": classes, "embedding_size": width}
        self._criterion = _made(self.criterion, self.criterion_settings, sizes)
        self._miner = _made(self.miner, self.miner_settings, sizes) if self.miner else None


class _Parameters(nn.ParameterList):
    def __init__(self, parameters: list[nn.Parameter], classes: int, width: int) -> None:
        super().__init__(parameters)
        self.sizes = classes, width


def _made(name: str, settings: dict[str, Any], sizes: dict[str, int]) -> Any:
    """`sizes` go to the classes that take them."""
    kind = _find(name, *KINDS)
    taken = {key for base in kind.__mro__ for key in inspect.signature(base.__init__).parameters}
    if typed := sizes.keys() & settings:
        raise ValueError(f"{min(typed)} follows from the model, so leave it out")
    given = {key: _setting(value, sizes) for key, value in settings.items()}
    return kind(**given, **{key: size for key, size in sizes.items() if key in taken})


def _setting(value: Any, sizes: dict[str, int]) -> Any:
    if isinstance(value, list):
        return [_setting(each, sizes) for each in value]
    if isinstance(value, dict):
        return _made(value.get("type", ""), {k: v for k, v in value.items() if k != "type"}, sizes)
    if isinstance(value, int) and abs(value) > LARGEST:
        raise ValueError(f"a whole number may be at most {LARGEST:,}, not {value:,}")
    return value


def _find(name: str, *kinds: str) -> Any:
    for kind in kinds:
        if name in classes_of(kind):
            return classes_of(kind)[name]
    raise ValueError(f"{name!r} is none of pytorch-metric-learning's {', '.join(kinds)}")


@cache
def classes_of(kind: str) -> dict[str, type]:
    try:
        members = vars(import_module(f"{LIBRARY}.{kind}"))
    except ImportError as error:
        raise ValueError('it needs an extra: pip install ".[metric-learning]"') from error
    return {
        name: each
        for name, each in members.items()
        if isinstance(each, type) and each.__module__.startswith(f"{LIBRARY}.{kind}.")
    }
