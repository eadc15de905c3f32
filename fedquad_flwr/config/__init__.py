"""Settings: their schema, and composing them with Hydra."""
