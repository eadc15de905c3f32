"""Federated metric learning on Flower, Ray and Hydra."""

from importlib import import_module
from typing import Any

from fedquad_flwr.errors import FedQuadError

__all__ = ["FedQuadError", "Run", "train"]
__version__ = "0.5.0"


def __getattr__(name: str) -> Any:
    if name in ("Run", "train"):
        return getattr(import_module("fedquad_flwr.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
