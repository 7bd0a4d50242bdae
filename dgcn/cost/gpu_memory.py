"""Peak memory by rank when ranks compute on GPUs: that of the device, and apart from it that of the host.

The tensors follow from the code of the torch and Triton kernels. The runtimes' sizes are guesses.
"""

from __future__ import annotations

import numpy as np

from dgcn.cost.memory import Memory
from dgcn.cost.statistics import ReachCounts
from dgcn.cost.workload import Operation
from dgcn.layout import GridShape

_HOST_RUNTIME_BYTES = 1536 << 20
"""Python and torch's CUDA build."""
_CONTEXT_BYTES = 768 << 20
"""CUDA's context, the loaded kernels and the libraries' workspaces."""
_COMMUNICATOR_BYTES = 384 << 20
"""NCCL's buffers, for the world and for each row or column that is not the world."""
_FRAGMENTATION = 1.1
_SELECTION_BYTES, _SORT_BYTES = 21, 36
"""For each entry, while a part of the block is selected, and while it is transposed."""
_TILING_BYTES, _TILING_ENTRIES = 72, 1 << 24
"""Triton's search for dense tiles, for each of the entries that it takes at a time."""
_NOISE_BYTES, _NOISE_ELEMENTS = 12, 1 << 26
"""torch's dropout, for each of the elements that it takes at a time."""
_PACKED_COLUMNS, _PACKED_ALIGNMENT = 256, 16
_TILE_BYTES = 20
"""For each element of Triton's packed operand: its bfloat16 terms, and their partial sums."""


def runtime_bytes(shape: GridShape) -> int:
    """What a GPU holds beside torch's tensors."""
    communicators = (shape.size > 1) + 2 * (shape.rows > 1 and shape.columns > 1)
    return _CONTEXT_BYTES + communicators * _COMMUNICATOR_BYTES


class GpuMemory(Memory):
    def peak(self) -> np.ndarray:
        """The host holds a slice's edges and features only on their way to the device."""
        features = 4.0 * self._sizes.features * self._whole.vertices
        return _HOST_RUNTIME_BYTES + self._entry_bytes * self._whole.entries + features

    def device_peak(self) -> np.ndarray:
        return runtime_bytes(self._layout.shape) + _FRAGMENTATION * self._data()

    @property
    def _is_triton(self) -> bool:
        return self._workload.kernel == "triton"

    def _delivery(self) -> np.ndarray:
        return super()._delivery() + _SELECTION_BYTES * self._whole.entries * (self._layout.shape.columns > 1)

    def _training(self) -> np.ndarray:
        """The allocator reuses for activations what making the plans has freed."""
        held, making = self._plans()
        return self._constants() + np.maximum(making, held + self._activations())

    def _making(self, rows: ReachCounts, directions: int) -> np.ndarray:
        if self._has_neighbours:
            return (_SORT_BYTES if directions > 1 else _SELECTION_BYTES) * rows.entries
        part = rows.entries / self._row_parts
        tile = part / self._column_parts
        selecting = _SELECTION_BYTES * part * (rows is not self._whole or self._layout.shape.size > 1)
        sorting = _SORT_BYTES * tile * (directions > 1)
        tiling = (_TILING_BYTES * np.minimum(tile, _TILING_ENTRIES) + self._entry_bytes * tile) * self._is_triton
        return np.maximum.reduce([selecting, sorting, tiling])

    def _prepared_entry_bytes(self) -> float:
        """cuSPARSE needs values even if all are one."""
        return self._entry_bytes if self._is_triton else 8

    def _scratch_row_bytes(self, columns: int) -> float:
        if not self._is_triton:
            return 8.0 * columns  # the scaled operand and the sums
        padded = -(-min(columns, _PACKED_COLUMNS) // _PACKED_ALIGNMENT) * _PACKED_ALIGNMENT
        return padded * (4.0 + _TILE_BYTES * self._has_long_rows)

    def _temporaries(self, operation: Operation) -> np.ndarray | float:
        """The trace does not say which matrices get dropout, so any may."""
        if self._is_triton or operation.kind != "matrix" or operation.width < 0:
            return super()._temporaries(operation)
        elements = operation.width * self._counts(self._pruned(operation.reach)).vertices
        return _NOISE_BYTES * np.minimum(elements, _NOISE_ELEMENTS)
