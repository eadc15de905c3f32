"""The server's side of training: sampling, aggregation, its optimiser and the final model."""
