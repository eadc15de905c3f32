"""The Strategy, the two apps and their launch: all that imports Flower or Ray."""

from typing import Any

__all__ = ["FedQuadStrategy"]


def __getattr__(name: str) -> Any:
    """The Strategy loads Flower and PyTorch, which a command that only checks settings must not."""
    if name == "FedQuadStrategy":
        from fedquad_flwr.flower.strategy import FedQuadStrategy

        return FedQuadStrategy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
