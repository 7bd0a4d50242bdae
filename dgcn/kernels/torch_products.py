"""Sparse products through torch, torch-sparse and torch-scatter, on any device."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from itertools import pairwise

import torch
from torch import Tensor

from dgcn.kernels.base import NO_EPILOGUE, NO_SCALES, Block, Epilogue, Scales, check_product
from dgcn.kernels.torch_epilogue import apply_epilogue

_SCATTER_ENTRIES = 1 << 18
"""Entries gathered at a time, which bounds the temporary matrix of messages."""


class TorchProduct(ABC):
    """Scaling, the diagonal term and the epilogue around a plain float32 product."""

    def __init__(self, block: Block) -> None:
        self._shape = block.num_rows, block.num_columns
        self._is_empty = block.num_entries == 0

    @abstractmethod
    def _times(self, x: Tensor) -> Tensor:
        """B·x in a new matrix, for a contiguous float32 x."""

    @torch.no_grad()
    def multiply(
        self, x: Tensor, out: Tensor, scales: Scales = NO_SCALES, epilogue: Epilogue = NO_EPILOGUE, add: bool = False
    ) -> None:
        rows, columns = self._shape
        check_product(self._shape, x, out)
        if self._is_empty or out.numel() == 0:
            total = x.new_zeros(out.shape, dtype=torch.float32)
        else:
            total = self._times((x.float() if scales.right is None else x * scales.right[:, None]).contiguous())
        if scales.left is not None:
            total *= scales.left[:, None]
        if add:
            total += out
        diagonal, own_rows = scales.diagonal, scales.diagonal_rows
        if diagonal is not None and own_rows is None:
            total.addcmul_(x[:rows], diagonal[:, None])
        elif diagonal is not None and own_rows is not None and columns:
            own = x.index_select(0, own_rows.clamp(min=0)) * diagonal[:, None]
            total += own.masked_fill_((own_rows < 0)[:, None], 0)
        out.copy_(apply_epilogue(total, epilogue))


class CsrProduct(TorchProduct):
    """MKL on the CPU and cuSPARSE on CUDA, for a block with ascending, distinct columns."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        index_type = torch.int32 if block.num_entries < 2**31 else torch.int64
        values = torch.ones_like(block.columns, dtype=torch.float32) if block.values is None else block.values
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            parts = block.offsets.to(index_type), block.columns.to(index_type), values
            self._matrix = torch.sparse_csr_tensor(*parts, self._shape, device=values.device, check_invariants=False)

    def _times(self, x: Tensor) -> Tensor:
        return self._matrix @ x


class TorchSparseProduct(TorchProduct):
    def __init__(self, block: Block) -> None:
        from torch_sparse import SparseTensor

        super().__init__(block)
        self._matrix = SparseTensor(
            rowptr=block.offsets,
            col=block.columns.long(),
            value=block.values,
            sparse_sizes=self._shape,
            is_sorted=True,
            trust_data=True,
        )

    def _times(self, x: Tensor) -> Tensor:
        return self._matrix.matmul(x)


class TorchScatterProduct(TorchProduct):
    """Gathers one message per entry and sums them by row, a range of rows at a time."""

    def __init__(self, block: Block) -> None:
        from torch_scatter import segment_sum_csr

        super().__init__(block)
        self._segment_sum = segment_sum_csr
        cuts = torch.searchsorted(
            block.offsets, block.offsets.new_tensor(range(0, block.num_entries, _SCATTER_ENTRIES))
        )
        self._pieces = []
        for start, stop in pairwise(sorted({0, *cuts.tolist(), block.num_rows})):
            offsets = block.offsets[start : stop + 1]
            entries = slice(int(offsets[0]), int(offsets[-1]))
            if entries.start < entries.stop:
                values = None if block.values is None else block.values[entries, None]
                self._pieces.append((slice(start, stop), offsets - offsets[0], block.columns[entries], values))

    def _times(self, x: Tensor) -> Tensor:
        total = x.new_zeros(self._shape[0], x.shape[1])
        for rows, offsets, columns, values in self._pieces:
            messages = x.index_select(0, columns)
            total[rows] = self._segment_sum(messages if values is None else messages.mul_(values), offsets)
        return total
