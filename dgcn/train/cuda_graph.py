"""A CUDA graph: the kernels that a function launches, recorded once with their addresses and launched again as one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import torch
from torch import Tensor

_ROOM = 3
"""A graph keeps a step's temporaries in a pool of its own. Validation needs as much again, and both pools fragment."""


class StepGraph(Protocol):
    """Holds one recording at a time."""

    def has_room(self) -> bool:
        """Whether the device can keep a recording's memory, and still do all that it has done so far."""

    def warm_up(self, step: Callable[[], Tensor]) -> Tensor:
        """Run `step` where it will be recorded, so that libraries make their handles and workspaces beforehand."""

    def capture(self, step: Callable[[], Tensor]) -> Tensor:
        """Record `step` without running it. Returns the tensor into which each replay writes its result."""

    def replay(self) -> None: ...

    def release(self) -> None:
        """Drop the recording, if there is one."""


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be recorded
        self._graph: torch.cuda.CUDAGraph | None = None

    def has_room(self) -> bool:
        torch.cuda.empty_cache()
        temporaries = torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)
        return torch.cuda.mem_get_info(self._device)[0] >= _ROOM * temporaries

    def warm_up(self, step: Callable[[], Tensor]) -> Tensor:
        with self._on_side_stream():
            return step()

    def capture(self, step: Callable[[], Tensor]) -> Tensor:
        # Not `torch.cuda.graph`, which leaves the side stream current if the recording fails.
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with self._on_side_stream():
            torch.cuda.empty_cache()  # the graph's pool cannot take over cached memory, nor free it while recording
            try:
                graph.capture_begin(pool)
                try:
                    with _waiting_refused():
                        result = step()
                finally:
                    graph.capture_end()
            except Exception:
                # After a failure, torch 2.11 goes on treating the allocator as recording, and never frees its cache.
                # Later releases have ended that already, and say so by raising.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._stream.device_index, pool)
                raise
        self._graph = graph
        return result

    def replay(self) -> None:
        assert self._graph is not None
        self._graph.replay()

    def release(self) -> None:
        if self._graph is not None:
            torch.cuda.synchronize(self._device)
            self._graph = None

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The device is idle before and after, so tensors may pass freely between the two streams."""
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)


@contextmanager
def _waiting_refused() -> Iterator[None]:
    """An operation that would wait for the device raises first. CUDA's own refusal would spoil the whole recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
