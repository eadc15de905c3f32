"""Readers: each lists the images of one kind of source, with their labels, sites and splits."""
