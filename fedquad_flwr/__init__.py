"""Federated metric learning on Flower, Ray and Hydra."""
