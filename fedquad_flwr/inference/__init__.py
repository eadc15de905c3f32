"""Using a trained model: `load(run).predict(images)`."""

from fedquad_flwr.inference.gallery import Gallery, Match
from fedquad_flwr.inference.model import Answer, Model, Prediction, load

__all__ = ["Answer", "Gallery", "Match", "Model", "Prediction", "load"]
