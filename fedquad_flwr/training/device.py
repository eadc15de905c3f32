"""Choosing the device and the precision, from the hardware's features."""

import ctypes
import platform

import torch

from fedquad_flwr.errors import FedQuadError


def choose_device(wanted: str) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise FedQuadError("runtime.device=cuda, but PyTorch sees no GPU")
    if wanted == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return wanted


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


def keep_freed_memory() -> None:
    """Have glibc reuse a step's buffers, where it would unmap them and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)
