"""Tasks and replies as Flower records.

All tensors travel as one array: between real machines, each array costs several requests.
"""

import json
from dataclasses import asdict, replace
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from safetensors import SafetensorError
from safetensors.torch import load, save

from fedquad_flwr.config.schema import Config, from_dict
from fedquad_flwr.federation.messages import Reply, Task
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.tensors import Tensors


def encode_task(task: Task) -> RecordDict:
    # The server's paths are nobody else's business.
    data = replace(task.cfg.data, path=None, images=None, cache=None)
    cfg = replace(task.cfg, data=data, output=None, resume=None)
    return _encode(asdict(replace(task, cfg=cfg, tensors={})), task.tensors)


def decode_task(content: RecordDict) -> Task:
    header, tensors = _decode(content)
    spec = header["spec"] and ModelSpec.from_json(header["spec"])
    cfg = from_dict(Config, header["cfg"])
    header.update(cfg=cfg, spec=spec, tensors=tensors)
    return Task(**header)


def encode_reply(reply: Reply) -> RecordDict:
    return _encode({"details": reply.details, "error": reply.error}, reply.tensors)


def decode_reply(content: RecordDict) -> Reply:
    try:
        header, tensors = _decode(content)
        details, error = dict(header["details"]), header["error"]
        if isinstance(outcomes := details.get("outcomes"), list):
            details["outcomes"] = [e if type(e) is int else printable(e) for e in outcomes]
        return Reply(details, tensors, None if error is None else printable(error))
    except (KeyError, TypeError, ValueError, RuntimeError, SafetensorError):
        return Reply(error="its reply is malformed")


def printable(reason: object) -> str:
    """A node's words, as part of one line of our log."""
    words = "".join(each if each.isprintable() else " " for each in str(reason)[:2000]).split()
    return " ".join(words)


def _encode(header: dict[str, Any], tensors: Tensors) -> RecordDict:
    packed = save(tensors)
    array = Array(dtype="uint8", shape=(len(packed),), stype="safetensors", data=packed)
    return RecordDict(
        {
            "header": ConfigRecord({"json": json.dumps(header)}),
            "tensors": ArrayRecord({"all": array}),
        }
    )


def _decode(content: RecordDict) -> tuple[dict[str, Any], Tensors]:
    header = json.loads(str(content.config_records["header"]["json"]))
    return header, load(content.array_records["tensors"]["all"].data)
