"""What protects the images behind a client's answers."""

PUBLIC_KEY = r"[0-9a-f]{128}"  # a site's: an Ed25519 key and an X25519 key, in hex
