"""Splits: which images are for testing, which are held out, and which client holds the rest."""
