"""Federated metric learning on Flower, Ray and Hydra."""

__version__ = "0.3.0"
