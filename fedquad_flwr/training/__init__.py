"""The local loop, and how it runs on each device."""
