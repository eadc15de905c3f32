"""Using a trained model: `load(run).predict(images)`."""

from fedquad_flwr.inference.model import Model, Prediction, load

__all__ = ["Model", "Prediction", "load"]
