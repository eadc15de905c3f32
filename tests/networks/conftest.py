import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(same_start):
    """These networks are too small to share among cores."""
    torch.set_num_threads(1)
