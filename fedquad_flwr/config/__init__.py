"""Settings: the typed schema, its checks, and composing it with Hydra."""
