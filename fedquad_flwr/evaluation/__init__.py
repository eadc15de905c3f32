"""Scoring a network: its head, kNN, a linear probe, and the geometry of its embeddings."""
