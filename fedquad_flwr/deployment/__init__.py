"""Real sites: what runs at each, and how the server finds them and scores with their help."""
