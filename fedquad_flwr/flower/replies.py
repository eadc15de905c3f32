"""Checks and averages the replies of a ClientApp that was written for Flower's FedAvg."""

import math
from collections import Counter, defaultdict
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from fedquad_flwr.flower.mean import weighted_mean
from fedquad_flwr.flower.records import printable


def faults(replies: list[Message], weight_key: str, sent: ArrayRecord | None) -> dict[int, str]:
    """Why a reply is left out, by its place in the list. With `sent`, arrays are expected back."""
    found = {n: why for n, each in enumerate(replies) if (why := _fault(each, weight_key, sent))}
    if sent is None:
        return found
    forms = {n: _form(_arrays(each.content)) for n, each in enumerate(replies) if n not in found}
    # Clients may return part of a model, or start from none: then the most common form counts.
    counts, whole = Counter(forms.values()), _form(sent)
    usual = whole if whole in counts else max(counts, key=counts.__getitem__, default=whole)
    for n, form in forms.items():
        if form != usual:
            found[n] = f"its array {min(form ^ usual)[0]!r} is missing, extra or of another shape"
    return found


def mean_arrays(contents: list[RecordDict], weight_key: str) -> ArrayRecord:
    records, weights = list(map(_arrays, contents)), [_weight(c, weight_key) for c in contents]
    means = ArrayRecord()
    for name in records[0]:
        means[name] = Array(weighted_mean([each[name].numpy() for each in records], weights))
    return means


def mean_metrics(contents: list[RecordDict], weight_key: str) -> MetricRecord:
    """Each metric is averaged over the clients that report it."""
    values, weights = defaultdict[str, list[np.ndarray]](list), defaultdict[str, list[float]](list)
    for content in contents:
        for name, value in _metrics(content).items():
            values[name].append(np.array(value, np.float64))
            weights[name].append(_weight(content, weight_key))
    alike = [name for name, each in values.items() if len(set(map(np.shape, each))) == 1]
    means = {name: weighted_mean(values[name], weights[name]).tolist() for name in alike}
    return MetricRecord({name: mean for name, mean in means.items() if name != weight_key})


def _fault(reply: Message, weight_key: str, sent: ArrayRecord | None) -> str | None:
    if reply.has_error():
        return printable(str(reply.error.reason)[-300:]) or "it failed"
    content = reply.content
    if len(content.metric_records) != 1 or weight_key not in _metrics(content):
        return f"its reply needs one MetricRecord, with the weighted_by_key {weight_key!r}"
    weight = _metrics(content)[weight_key]
    if isinstance(weight, list) or not 0 < weight < math.inf:
        return f"its {weight_key} is {printable(weight)}, not a positive number"
    if sent is None:
        return None
    if len(content.array_records) != 1 or not _arrays(content):
        return "its reply needs one ArrayRecord, with arrays in it"
    for name, array in _arrays(content).items():
        if not _is_sound(array, sent.get(name)):
            return f"its array {name!r} is unreadable, or not finite"
    return None


def _is_sound(array: Array, sent: Array | None) -> bool:
    """An infinity may come back where it was sent, as in an attention mask."""
    try:
        values = array.numpy()
        if values.shape != tuple(array.shape) or values.dtype.kind not in "biufc":
            return False
        odd = ~np.isfinite(values)
        return not odd.any() or (
            sent is not None and np.array_equal(values[odd], sent.numpy()[odd], equal_nan=True)
        )
    except Exception:  # a node can send any bytes, and NumPy has many errors for them
        return False


def _form(record: ArrayRecord) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((name, tuple(array.shape)) for name, array in record.items())


def _arrays(content: RecordDict) -> ArrayRecord:
    return next(iter(content.array_records.values()))


def _metrics(content: RecordDict) -> MetricRecord:
    return next(iter(content.metric_records.values()))


def _weight(content: RecordDict, weight_key: str) -> float:
    return cast(float, _metrics(content)[weight_key])
