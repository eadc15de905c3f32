"""GPUs that PyTorch lists and we can't use. They are simulated: none of these needs a GPU."""

import pytest
import torch

from fedquad_flwr.client.device import choose_device
from fedquad_flwr.errors import FedQuadError

TOO_OLD = "CUDA error: no kernel image is available for execution on the device"
TAKEN = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


@pytest.fixture
def gpu(monkeypatch):
    """PyTorch lists a GPU, whose tensors are the CPU's. With a fault, making one raises it."""

    def install(fault=None):
        real = torch.ones

        def ones(*size, device=None, **options):
            if device == "cuda" and fault:
                raise RuntimeError(f"{fault}\nCUDA kernel errors might be asynchronously reported")
            return real(*size, **options)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "ones", ones)

    return install


def test_a_gpu_that_works_is_chosen(gpu, said):
    gpu()
    assert (choose_device("auto"), choose_device("cuda"), said.text) == ("cuda", "cuda", "")


@pytest.mark.parametrize("fault", [TOO_OLD, TAKEN])
def test_a_gpu_that_does_not_work_is_passed_over_or_refused(gpu, said, fault):
    gpu(fault)
    assert choose_device("auto") == "cpu" and fault in said.text
    with pytest.raises(FedQuadError) as refusal:
        choose_device("cuda")
    assert fault in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize("wanted", ["auto", "mps"])
def test_beside_an_apple_gpu_a_run_trains_the_cpus_model(drive, monkeypatch, said, wanted):
    expected = drive("rounds=1").model
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    run = drive("rounds=1", f"runtime.device={wanted}")
    assert run.model == expected and run.summary["device"] == "cpu"
    assert "Apple's GPU has no float64" in said.text


def test_an_apple_gpu_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(FedQuadError, match="no Apple GPU"):
        choose_device("mps")
