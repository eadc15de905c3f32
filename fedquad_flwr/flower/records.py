"""Tasks and replies as ordinary Flower records. docs/flower.md lists what each one holds."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedquad_flwr import __version__
from fedquad_flwr.config.schema import Config, from_dict
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.messages import Reply, Task
from fedquad_flwr.tensors import Tensors

# Between real machines each array costs several requests, so smaller tensors share one.
OWN_ARRAY_BYTES = 64 << 10


def encode_arrays(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})


def decode_arrays(record: ArrayRecord) -> Tensors:
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


def encode_config(cfg: Config, timeout: float | None) -> ConfigRecord:
    deadline = {"deadline": time.time() + timeout} if timeout else {}
    values = {"version": __version__, "settings": _settings(cfg)}
    return ConfigRecord(dict(_flattened(values | deadline)))


class Packer:
    """Tasks in a row that have the very same tensors share one encoded copy of them."""

    def __init__(self) -> None:
        self._tensors, self._packed = Tensors(), _packed({})

    def pack(self, tensors: Tensors) -> tuple[ArrayRecord, dict[str, Any]]:
        last = self._tensors
        if tensors.keys() != last.keys() or any(t is not last[k] for k, t in tensors.items()):
            self._tensors, self._packed = tensors, _packed(tensors)
        return self._packed


def encode_task(
    task: Task, cfg: Config, sent: Collection[str] = (), packer: Packer | None = None
) -> RecordDict:
    """What a task adds to a message that has the config `cfg` and the arrays named in `sent`."""
    own = {name: t for name, t in task.tensors.items() if name not in sent}
    arrays, layout = packer.pack(own) if packer else _packed(own)
    values = {
        "kind": task.kind,
        "round": task.round,
        "clients": task.clients,
        "node": task.node,
        "details": task.details,
        "spec": task.spec and asdict(task.spec),
        "layout": layout,
    }
    if task.cfg != cfg:
        common = _settings(cfg)
        values["settings"] = {k: v for k, v in _settings(task.cfg).items() if v != common[k]}
    content = RecordDict({"task": ConfigRecord(dict(_flattened(values)))})
    if arrays:
        content["task-arrays"] = arrays
    return content


def decode_task(content: RecordDict) -> Task:
    values, config = (_nested(content.config_records[name]) for name in ("task", "config"))
    cfg = from_dict(Config, config["settings"] | values.pop("settings", {}))
    tensors = _unpacked(content, values.pop("layout"))
    values["spec"] = values["spec"] and ModelSpec.from_json(values["spec"])
    return Task(cfg=cfg, tensors=tensors, **values)


def encode_reply(reply: Reply) -> RecordDict:
    arrays, layout = _packed(reply.tensors)
    metrics = {name: value for name, value in reply.details.items() if _is_metric(value)}
    details = {name: value for name, value in reply.details.items() if name not in metrics}
    values = {"details": details, "error": reply.error, "layout": layout}
    content = RecordDict({"reply": ConfigRecord(dict(_flattened(values)))})
    if arrays:
        content["arrays"] = arrays
    if metrics:
        content["metrics"] = MetricRecord(metrics)
    return content


def decode_reply(content: RecordDict) -> Reply:
    try:
        values = _nested(content.config_records["reply"])
        details = {**values["details"], **content.metric_records.get("metrics", MetricRecord())}
        if isinstance(outcomes := details.get("outcomes"), list):
            details["outcomes"] = [e if type(e) is int else printable(e) for e in outcomes]
        error = None if values["error"] is None else printable(values["error"])
        return Reply(details, _unpacked(content, values["layout"]), error)
    except Exception:  # a node can send any bytes, and NumPy has many errors for them
        return Reply(error="its reply is malformed")


def printable(reason: object) -> str:
    """A node's words, as part of one line of our log."""
    words = "".join(each if each.isprintable() else " " for each in str(reason)[:2000]).split()
    return " ".join(words)


def _settings(cfg: Config) -> dict[str, Any]:
    """The server's paths are nobody else's business."""
    data = replace(cfg.data, path=None, images=None, cache=None)
    model = replace(cfg.model, init=None)
    return asdict(replace(cfg, data=data, model=model, output=None, resume=None))


def _packed(tensors: Tensors) -> tuple[ArrayRecord, dict[str, Any]]:
    """Small tensors lie end to end, an array for each dtype. The layout has their shapes."""
    record = encode_arrays({k: t for k, t in tensors.items() if t.nbytes >= OWN_ARRAY_BYTES})
    groups = defaultdict[str, dict[str, np.ndarray]](dict)
    for name, tensor in tensors.items():
        if name not in record:
            groups[f"small-{tensor.numpy().dtype}"][name] = tensor.numpy()
    for key, group in groups.items():
        record[key] = Array(np.concatenate([each.ravel() for each in group.values()]))
    return record, {key: [(k, a.shape) for k, a in group.items()] for key, group in groups.items()}


def _unpacked(content: RecordDict, layout: dict[str, Any]) -> Tensors:
    tensors: Tensors = {}
    for record in content.array_records.values():
        tensors |= decode_arrays(record)
    for key, shapes in layout.items():
        parts = tensors.pop(key).split([torch.Size(shape).numel() for _, shape in shapes])
        for (name, shape), part in zip(shapes, parts, strict=True):
            tensors[str(name)] = part.view(shape).clone()  # one that is kept must not hold them all
    return tensors


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With dotted keys. What a ConfigRecord can't hold, such as None, becomes JSON in bytes."""
    for key, value in values.items():
        if isinstance(value, dict) and value and all(_is_text(k) and "." not in k for k in value):
            yield from _flattened(value, f"{prefix}{key}.")
        elif type(value) is bool or _is_text(value) or _is_metric(value):
            yield prefix + key, value
        else:
            yield prefix + key, json.dumps(value).encode()


def _nested(record: ConfigRecord) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in record.items():
        *parents, last = key.split(".")
        place = values
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = json.loads(value) if isinstance(value, bytes) else value
    return values


def _is_text(value: object) -> bool:
    return type(value) is str and value != "" and value.isprintable()


def _is_metric(value: Any) -> bool:
    """A 64-bit number, or a list of numbers of one type."""
    items = value if type(value) is list else [value]
    kinds = set(map(type, items))
    return kinds == {float} or (kinds == {int} and max(map(abs, items)) < 2**63)
