"""A round: whom to select, what to ask of them, and how to fold in their replies."""
