"""Stored settings of an earlier format, as today's settings that mean the same."""

import copy
from typing import Any

_WITH_DISTANCE = ("FedQuad", "Quadruplet", "Triplet")


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a run's config.yaml, in today's format.

    The file itself tells its format, since only format 1 lacks `data.rules`. So what is settled
    here stays settled when a resumed run writes its settings again.
    """
    if "rules" in stored.get("data", {}):
        return stored
    values = copy.deepcopy(stored)
    values.setdefault("data", {})["rules"] = 1
    values.setdefault("eval", {})["calibrate"] = False
    server = values.get("server", {})
    if server.get("name") == "average" and (server.get("momentum") or server.get("lr", 1) != 1):
        server["name"] = "momentum"  # format 1 applied both, whatever the name
    method = values.get("method", {})
    for term in method.get("terms", {}).values():
        kind = _own_name(term["type"])
        if kind == "ModelContrast":
            term["first_visit"] = method["first_visit"] = "none"
        elif kind in _WITH_DISTANCE and term.get("distance") != "squared":
            term["distance"] = "euclidean"  # as any other word was read
    return values


def _own_name(type_: str) -> str:
    """A term of ours may be named with its module or without."""
    return type_.rpartition(".")[2] if type_.startswith("fedquad_flwr.methods.") else type_
