"""Running fp32 code in float64, to compare two ways of computing the same thing.

ReLU, max pooling and hinges have kinks. In fp32, rounding puts a value on either side of one,
depending on the CPU and the thread count, and from there the two ways train apart.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode


class _Widen(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@contextmanager
def float64():
    """Whatever asks PyTorch for fp32 gets float64."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a mode holds in its own thread alone, so no work may go to others
    torch.set_default_dtype(torch.float64)
    try:
        with _Widen():
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
