"""Flower's ServerApp: composes the Hydra config and runs the rounds."""

from fedquad_flwr.flower.server import build_server_app

app = build_server_app()
