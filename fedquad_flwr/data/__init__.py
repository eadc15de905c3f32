"""Images as mapped uint8 arrays, and their division among clients."""
