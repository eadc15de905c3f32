"""The network: a backbone, an embedding layer and a head."""
