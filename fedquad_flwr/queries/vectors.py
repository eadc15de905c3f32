"""All that a site adds to a sum, as one vector of whole numbers."""

from collections.abc import Mapping
from math import prod

import numpy as np
import torch

from fedquad_flwr.queries.catalogue import axes
from fedquad_flwr.queries.declaration import Combine, Query
from fedquad_flwr.queries.masking import summed_part
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.sums import SENDERS, WeightedSum
from fedquad_flwr.tensors import Tensors, nest, under

Layout = dict[str, tuple[int, ...]]  # the shape of each tensor in the vector, in their order


def layout_of(query: Query, task: Task, known: Mapping[str, tuple[int, ...]]) -> Layout:
    """The fields whose shapes are declared, and the `known` ones whose shapes are left open.

    An optional field comes with the count of its senders, for those who send zeros in its place.
    """
    fields, lengths = summed_part(query).asked_for(task, at_site=True), axes(task)
    layout = {
        field.key: tuple(lengths[a] if isinstance(a, str) else a for a in field.shape or ())
        for field in fields
        if not field.is_open
    } | dict(known)
    for key in list(layout):
        field = next(field for field in fields if field.matches(key))
        if field.optional and field.combine is Combine.MEAN:
            layout[_senders(key)] = (2,)
    return dict(sorted(layout.items()))  # type: ignore[arg-type]


def to_vector(summed: Tensors, images: int, planned: int, layout: Layout) -> np.ndarray:
    """A site's means become its terms of the fixed-point sum, just as in a simulation."""
    terms = dict(summed)
    if means := under("update", summed):
        total = WeightedSum(planned)
        total.add(means, images)
        terms |= nest("update", total.partial())
        terms |= {_senders(f"update/{name}"): torch.tensor([images, 1]) for name in means}
    vector = np.zeros(sum(map(prod, layout.values())), np.int64)
    for key, part in from_vector(vector, layout).items():
        if key in terms:
            part.numpy()[...] = terms[key].numpy()
    return vector


def from_vector(vector: np.ndarray, layout: Layout) -> Tensors:
    """Views of the vector."""
    parts = torch.from_numpy(vector).split([prod(shape) for shape in layout.values()])
    return {key: part.view(shape) for (key, shape), part in zip(layout.items(), parts, strict=True)}


def without_unsent(opened: Tensors) -> Tensors:
    """Without the optional fields that no site has sent."""
    unsent = [key for key in opened if _senders(key) in opened and not opened[_senders(key)].any()]
    return {k: t for k, t in opened.items() if k not in (*unsent, *map(_senders, unsent))}


def _senders(key: str) -> str:
    return f"update/{SENDERS}/{key.removeprefix('update/')}"
