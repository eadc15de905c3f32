"""An update's way through a chain of transforms, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.client.transforms import Transform, build_transforms
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.queries.messages import BadReply, Task
from fedquad_flwr.queries.respond import Answer
from fedquad_flwr.queries.sums import check_finite
from fedquad_flwr.seeds import generator
from fedquad_flwr.tensors import Tensors, nest, under

RESIDUAL = "error_feedback/residual"  # in a client's state


class Encoded(NamedTuple):
    sent: Tensors  # named POSITION/NAME, by the position of the transform in the chain
    sizes: list[int]  # how many values each transform was given
    residual: Tensor | None  # what was lost, if a transform has error feedback


def encoded(
    answer: Answer, task: Task, rng: np.random.Generator, residual: Tensor | None
) -> Answer:
    """A training's answer with the parameters' encoded change in their place."""
    values = dict(answer.values)
    change = values.pop("weights/parameters").cpu() - task.tensors["weights/parameters"]
    check_finite({"parameters": change})
    sent, _, lost = encode(build_transforms(task.cfg), change, rng, residual)
    state = answer.state if lost is None else answer.state | {RESIDUAL: lost}
    return answer._replace(values=values | nest("encoded", sent), state=state)


def encode(
    chain: Sequence[Transform], values: Tensor, rng: np.random.Generator, residual: Tensor | None
) -> Encoded:
    """`residual` is that of the client's last update.

    It is added at the first transform with error feedback, so that it never brings back what an
    earlier one, such as clipping, took away on purpose.
    """
    first = next((at for at, each in enumerate(chain) if each.error_feedback), None)
    sent, given = Tensors(), list[Tensor]()
    for at, transform in enumerate(chain):
        if at:
            values = sent.pop(f"{at - 1}/values", torch.zeros(()))
            if values.dtype != torch.float32 or values.ndim != 1:
                raise FedQuadError(
                    f"transforms: {_name(transform)} cannot follow {_name(chain[at - 1])}, which "
                    "leaves it no fp32 vector named `values`"
                )
        given.append(values + residual if at == first and residual is not None else values)
        sent |= nest(at, transform.encode(given[at], rng))
    sizes = [len(each) for each in given]
    lost = None if first is None else given[first] - _decode(chain, sent, sizes, first)
    return Encoded(sent, sizes, lost)


class Decoder:
    """The server's end of a chain, for updates to the parameters that clients `received`.

    It tries the chain, to learn what a client must send and to refuse one that cannot work.
    """

    def __init__(self, chain: Sequence[Transform], received: Tensor) -> None:
        rng, size = generator(0, "trial of transforms"), len(received)
        trial = torch.from_numpy(rng.standard_normal(size, np.float32))
        sent, self._sizes, _ = encode(chain, trial, rng, None)
        self._chain, self._received, self._form = chain, received, _form(sent)
        if _form(encode(chain, torch.zeros(size), rng, None).sent) != self._form:
            raise FedQuadError("transforms: the shapes that are sent must not depend on the values")
        _decode(chain, sent, self._sizes, 0)

    def __call__(self, update: Tensors) -> Tensors:
        """The inverse of `encoded`. Raises BadReply if no client could have made this update."""
        sent = under("encoded", update)
        if _form(sent) != self._form:
            raise BadReply("its update is not in the form that the run's transforms give")
        try:
            change = _decode(self._chain, sent, self._sizes, 0)
        except (ValueError, IndexError, RuntimeError) as error:
            raise BadReply(f"its update cannot be decoded: {error}") from error
        rest = {name: each for name, each in update.items() if not name.startswith("encoded/")}
        parameters = self._received.numpy() + change.numpy()  # NumPy starts no threads
        return rest | {"weights/parameters": torch.from_numpy(parameters)}


def _decode(chain: Sequence[Transform], sent: Tensors, sizes: list[int], at: int) -> Tensor:
    """The values that the transform at this position was given, as far as `sent` has them."""
    own = under(at, sent)
    if at + 1 < len(chain):
        own["values"] = _decode(chain, sent, sizes, at + 1)
    values = chain[at].decode(own, sizes[at])
    if values.dtype != torch.float32 or values.shape != (sizes[at],):
        raise FedQuadError(f"transforms: {_name(chain[at])} must decode to {sizes[at]} fp32 values")
    return values


def _form(sent: Tensors) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in sent.items()}


def _name(transform: Transform) -> str:
    return type(transform).__name__
