"""Steps as CUDA graphs. Replaying one is a single launch, and runs none of its Python."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

MOST_RECORDINGS = 256  # of one recorder, so that new sizes and settings cannot pile up

Action = Callable[[Tensor], None]


class Recorder:
    """The recorded steps of one replica, which always trains on one stream.

    A graph reads and writes fixed addresses. So whatever differs from one client to the next is
    copied into buffers that stay: by `hold` before the first step, and a step's input before it.
    """

    def __init__(self, pool: Any, device: str = "cuda") -> None:
        self._device = device
        self._pool = pool  # the stream's: its graphs never overlap, so they share their memory
        self._buffers: dict[Hashable, Tensor] = {}
        self._recordings: dict[Hashable, dict[int, Action | None]] = {}
        self._held: list[Hashable] = []
        self._images: Callable[[], Tensor | None] = lambda: None

    def begin(self, images: Tensor) -> None:
        """Before each client. `images` is the tensor that its steps gather from."""
        if self._images() is not images or self._count() > MOST_RECORDINGS:
            self._images, self._recordings, self._buffers = weakref.ref(images), {}, {}
        self._held = []

    def hold(self, tensor: Tensor) -> Tensor:
        """A copy at a fixed address: each client's nth call gets the same, if its shape is."""
        key = (len(self._held), tensor.shape, tensor.dtype)
        self._held.append(key)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(tensor, device=self._device)
        return self._buffers[key].copy_(tensor.detach(), non_blocking=True)

    def replaying(self, step: Action, settings: Hashable) -> Action:
        """`step`, run in Python for a batch of a new size, then recorded, and replayed after that.

        Clients share a recording only if their `settings` and the shapes they hold are equal.
        """
        known = self._recordings.setdefault((settings, *self._held), {})

        def run(packed: Tensor) -> None:
            size = packed.shape[1]
            if size not in known:  # cuDNN and Triton compile now, which they can't while recording
                known[size] = None
                step(packed)
                return
            replay = known[size] = known[size] or self._record(step, packed)
            replay(packed)

        return run

    def _record(self, step: Action, example: Tensor) -> Action:
        graph, given = torch.cuda.CUDAGraph(), example.clone(memory_format=torch.contiguous_format)
        # Not `torch.cuda.graph`, which waits for every stream and empties the allocator's cache.
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        try:
            step(given)
        finally:
            graph.capture_end()

        def replay(packed: Tensor) -> None:
            given.copy_(packed)
            graph.replay()

        return replay

    def _count(self) -> int:
        """What is kept, in recordings. A client that is never replayed still holds about eight
        buffers, so eight count as one."""
        return max(sum(map(len, self._recordings.values())), len(self._buffers) // 8)
