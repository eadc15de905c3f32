"""What protects the images behind a client's answers."""
