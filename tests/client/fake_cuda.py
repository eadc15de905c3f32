"""Stand-ins for torch.cuda's graphs and streams, which work on the CPU.

As on a GPU, recording a graph changes no tensor that existed before, and a replay runs the
recorded operations on the recorded tensors, without any of the Python that chose them.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    replays = 0
    _should_skip_dynamo = classmethod(lambda cls: False)  # or PyTorch's compiler is imported

    def capture_begin(self, pool=None, capture_error_mode=None):
        self.operations, self.before = [], []
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a value was read in Python"
        given = _tensors((args, kwargs))
        self.before += [(each, each.clone()) for each in given]
        result = op(*args, **(kwargs or {}))
        self.operations.append((op, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, value in reversed(self.before):
            if not tensor.equal(value):
                _overwrite(tensor, value)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for op, args, kwargs, result in self.operations:
            if not op.is_view:
                for old, new in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                    _overwrite(old, new)

    def pool(self):
        return self


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _overwrite(tensor, value):
    if 0 not in tensor.stride():  # an expanded tensor is written by way of its base
        tensor.data.copy_(value)


class FakeCuda:
    """`current` is the stream that work would go to."""

    def __init__(self, monkeypatch):
        self.current, self.synchronised = "default", 0
        fakes = {
            "CUDAGraph": Graph,
            "stream": self._stream,
            "set_stream": lambda stream: setattr(self, "current", stream),
            "default_stream": lambda: "default",
            "synchronize": lambda: setattr(self, "synchronised", self.synchronised + 1),
            "memory_reserved": lambda: 0,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(Graph, "replays", 0)
        monkeypatch.setattr("fedquad_flwr.client.streams._stream", lambda n: (n, Graph()))

    @contextmanager
    def _stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before
