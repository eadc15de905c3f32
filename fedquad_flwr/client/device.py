"""Choosing the device and the precision, from the hardware's features."""

import logging

import torch

from fedquad_flwr.errors import FedQuadError

log = logging.getLogger(__name__)


def choose_device(wanted: str) -> str:
    """`auto` is CUDA if that works here, and otherwise the CPU."""
    if wanted == "cuda" and (fault := cuda_fault()):
        raise FedQuadError(f"runtime.device=cuda, but {fault}")
    if wanted == "mps" and not torch.backends.mps.is_available():
        raise FedQuadError("runtime.device=mps, but PyTorch sees no Apple GPU")
    if wanted not in ("auto", "mps"):
        return wanted
    if torch.backends.mps.is_available():
        log.info("Using the CPU: Apple's GPU has no float64, which our sums and scores need")
    elif fault := gpu_fault():
        log.warning("Using the CPU: %s", fault)
    elif torch.cuda.is_available():
        return "cuda"
    return "cpu"


def cuda_fault() -> str | None:
    """Why CUDA can't be used here, or None if it can."""
    return gpu_fault() if torch.cuda.is_available() else "PyTorch sees no GPU"


def gpu_fault() -> str | None:
    """Why the GPU that PyTorch sees doesn't work. None if it does, or if there is none.

    PyTorch also lists a GPU that is too old or too new for its kernels, full, or reserved by
    another process. Only running something tells.
    """
    if not torch.cuda.is_available():
        return None
    try:
        ones = torch.ones(2, 2, 2, 2, device="cuda")
        (torch.conv2d(ones, ones).flatten(1) @ ones[0, 0]).sum().item()  # cuDNN and cuBLAS too
    except Exception as error:  # these share no type
        cause = str(error).strip().partition("\n")[0]
        return f"PyTorch {torch.__version__} cannot run on this GPU ({cause})"
    return None


def choose_precision(wanted: str, device: str) -> str:
    """`auto` is bf16 where the hardware has instructions for it; emulated, it is slower."""
    if wanted != "auto":
        return wanted
    if device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return "bf16" if native else "fp32"
