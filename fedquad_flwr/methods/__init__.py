"""The parts that a file under conf/method/ puts together."""

from fedquad_flwr.config.rules import NOT_NEGATIVE, POSITIVE, between
from fedquad_flwr.methods.batch_losses import (
    CrossEntropy,
    FedQuad,
    Quadruplet,
    Relaxation,
    SupCon,
    Triplet,
)
from fedquad_flwr.methods.drift import ControlVariates, ModelContrast, Proximal
from fedquad_flwr.methods.prototypes import Prototypes
from fedquad_flwr.methods.term import Pass, Step, Term, View, Visit

__all__ = [
    "NOT_NEGATIVE",
    "POSITIVE",
    "ControlVariates",
    "CrossEntropy",
    "FedQuad",
    "ModelContrast",
    "Pass",
    "Prototypes",
    "Proximal",
    "Quadruplet",
    "Relaxation",
    "Step",
    "SupCon",
    "Term",
    "Triplet",
    "View",
    "Visit",
    "between",
]
