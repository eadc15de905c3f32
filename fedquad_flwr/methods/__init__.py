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
from fedquad_flwr.methods.drift import ControlVariates, ModelContrast, Proximal, TripletProximal
from fedquad_flwr.methods.heads import SimplexHead, SphereProxies, VirtualEmbeddings
from fedquad_flwr.methods.label_skew import CalibratedLogits, NotTrueDistillation, RestrictedSoftmax
from fedquad_flwr.methods.metric_learning import MetricLearning
from fedquad_flwr.methods.prototypes import (
    BlendedContrast,
    ClientContrast,
    PrototypeDistance,
    Prototypes,
)
from fedquad_flwr.methods.pseudo_labels import PseudoLabels
from fedquad_flwr.methods.self_supervised import MoCo, SimCLR
from fedquad_flwr.methods.server_steps import DynamicRegulariser, Extrapolation, NormalisedAveraging
from fedquad_flwr.methods.sharpness import SharpnessAware
from fedquad_flwr.methods.spread import Decorrelation, PredictionVariance, Uniformity
from fedquad_flwr.methods.term import Pass, ServerRound, Step, Term, View, Visit

__all__ = [
    "NOT_NEGATIVE",
    "POSITIVE",
    "BlendedContrast",
    "CalibratedLogits",
    "ClientContrast",
    "ControlVariates",
    "CrossEntropy",
    "Decorrelation",
    "DynamicRegulariser",
    "Extrapolation",
    "FedQuad",
    "MetricLearning",
    "MoCo",
    "ModelContrast",
    "NormalisedAveraging",
    "NotTrueDistillation",
    "Pass",
    "PredictionVariance",
    "PrototypeDistance",
    "Prototypes",
    "Proximal",
    "PseudoLabels",
    "Quadruplet",
    "Relaxation",
    "RestrictedSoftmax",
    "ServerRound",
    "SharpnessAware",
    "SimCLR",
    "SimplexHead",
    "SphereProxies",
    "Step",
    "SupCon",
    "Term",
    "Triplet",
    "TripletProximal",
    "Uniformity",
    "View",
    "VirtualEmbeddings",
    "Visit",
    "between",
]
