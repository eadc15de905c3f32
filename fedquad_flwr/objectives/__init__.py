"""Samplers and losses: pure functions of tensors, usable in any PyTorch loop."""

from fedquad_flwr.objectives.losses import fedquad_loss
from fedquad_flwr.objectives.quadruplets import Quadruplets, sample_quadruplets

__all__ = ["Quadruplets", "fedquad_loss", "sample_quadruplets"]
