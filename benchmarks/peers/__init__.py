"""The simulators that FedQuad is timed against. They share no code with it."""
