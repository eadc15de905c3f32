"""Every random draw comes from here, so that results depend on the seed alone."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, round_: int = 0, client: int = 0) -> np.random.Generator:
    """The stream of one purpose, round and client, independent of every other."""
    key = (zlib.crc32(purpose.encode()), round_, client)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
