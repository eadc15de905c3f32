"""A backbone from the user's own package, named as MODULE.CLASS."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from fedquad_flwr.config.parts import find_part
from fedquad_flwr.config.schema import check_shape
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.models.spec import ModelSpec


def own_class(name: str) -> type[nn.Module]:
    """Only a subclass of nn.Module is ever called, whatever a configuration names."""
    with blaming(name, "can't be imported"), torch.random.fork_rng([]):  # an import may draw
        if (package := name.partition(".")[0]) not in sys.modules and not find_spec(package):
            raise FedQuadError(
                f"the backbone {name} can't be imported: Python finds no {package}. Install it, or "
                "put its folder on PYTHONPATH (PYTHONPATH=. for this folder)"
            )
        kind = find_part("model.backbone", name, nn.Module, {})
    with blaming(name, "must take the arguments `channels` and `size`"):
        inspect.signature(kind).bind(channels=1, size=1)
    return kind


def own_backbone(spec: ModelSpec) -> tuple[nn.Module, int]:
    """The module and the width of its output. The pass that finds it also makes lazy layers."""
    name, channels, size = spec.backbone, spec.channels, spec.size
    check_shape(size, channels)
    with blaming(name, f"can't be built with channels={channels}, size={size}"):
        model = own_class(name)(channels=channels, size=size)
    shape = (2, channels, size, size)
    with blaming(name, f"fails on images of shape {shape}"), torch.no_grad():
        rows = model.eval()(torch.zeros(shape))
    if not (isinstance(rows, Tensor) and rows.ndim == 2 and len(rows) == 2 and rows.numel()):
        found = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
        raise FedQuadError(
            f"the backbone {name} must return a row of features for each image, but for images of "
            f"shape {shape} it returns {found}"
        )
    for key, each in model.named_parameters():
        if nn.parameter.is_lazy(each):
            raise FedQuadError(f"the backbone {name} never uses its lazy {key}: give it a size")
        if each.requires_grad and each.dtype != torch.get_default_dtype():
            raise FedQuadError(f"the backbone {name} trains {key} in {each.dtype}, not in float32")
    return model.train(), rows.shape[1]


@contextmanager
def blaming(name: str, fault: str) -> Iterator[None]:
    """Any error of the user's code becomes one line."""
    try:
        yield
    except FedQuadError:
        raise
    except Exception as error:
        raise FedQuadError(f"the backbone {name} {fault} ({describe(error)})") from error
