import numpy as np
import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides for 90 images of noise, where a test needs many runs and no learning."""
    path = tmp_path_factory.mktemp("tiny") / "noise.npz"
    pixels = np.random.default_rng(0).integers(0, 256, (90, 4, 4), np.uint8)
    np.savez(path, train_images=pixels, train_labels=np.arange(90) % 3)
    return "data=custom", f"data.path={path}"
