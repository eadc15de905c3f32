"""Flower's ClientApp: trains the clients that a message names, or a real site's own images."""

from fedquad_flwr.flower.client import build_client_app

app = build_client_app()
