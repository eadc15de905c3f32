"""The server's side of a run under `privacy.epsilon`. It sees only sums with noise."""
