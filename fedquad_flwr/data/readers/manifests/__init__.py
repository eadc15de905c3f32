"""Manifests: from a file's bytes, through its header and columns, to a listing of images."""
