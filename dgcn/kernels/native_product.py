"""The native sparse product."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels.base import Block, DropoutMask
from dgcn.kernels.native_library import Context
from dgcn.kernels.native_requests import BLOCK, LAYOUT, MULTIPLY, PREPARE, Operands, is_plain, matrix


_LEAST_TILED_WORK = 1 << 20
"""Entries, and elements of the operand, from which a single wide product repays a layout."""


class NativeProduct(ABC):
    def __init__(self, context: Context, block: Block) -> None:
        self._context = context
        self._shape = block.num_rows, block.num_columns

    @abstractmethod
    def _run(self, operands: bytes, width: int) -> None: ...

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        *,
        column_scale: Tensor | None = None,
        row_scale: Tensor | None = None,
        accumulate: bool = False,
        diagonal: Tensor | None = None,
        diagonal_rows: Tensor | None = None,
        bias: Tensor | None = None,
        relu: bool = False,
        mask: DropoutMask | None = None,
        gate: Tensor | None = None,
        gate_scale: float = 1.0,
    ) -> None:
        rows, columns = self._shape
        given, shape = x.shape, out.shape
        if len(given) != 2 or given[0] != columns or shape != (rows, given[1]):
            raise UsageError(f"a {rows}×{columns} block cannot multiply {list(given)} into {list(shape)}")
        operands = Operands()
        total = out if is_plain(out) else operands.plain(out)
        request = MULTIPLY.pack(
            *matrix(operands.plain(x)),
            *matrix(total),
            operands.vector(column_scale, torch.float32, columns, "the column scale"),
            operands.vector(row_scale, torch.float32, rows, "the row scale"),
            accumulate,
            operands.vector(diagonal, torch.float32, rows, "the diagonal"),
            operands.vector(diagonal_rows, torch.int64, rows, "the diagonal's rows"),
            *operands.epilogue((rows, given[1]), bias, relu, mask, gate, gate_scale),
        )
        self._run(request, given[1])
        if total is not out:
            out.detach().copy_(total)


class LayoutProduct(NativeProduct):
    """Owns a copy of the block in the layout of kernels/layout.h."""

    def __init__(self, context: Context, block: Block, row_keys: Tensor | None, column_keys: Tensor | None) -> None:
        self._layout = ctypes.c_void_p()
        super().__init__(context, block)
        operands = Operands()
        request = PREPARE.pack(
            *operands.block(block),
            operands.vector(row_keys, torch.int32, block.num_rows, "the row keys"),
            operands.vector(column_keys, torch.int32, block.num_columns, "the column keys"),
            ctypes.addressof(self._layout),
        )
        context.run(context.library.dgcn_prepare, request)
        self._head = LAYOUT.pack(self._layout.value)

    def __del__(self) -> None:
        self._context.library.dgcn_free_layout(self._layout)

    def _run(self, operands: bytes, width: int) -> None:
        self._context.run(self._context.library.dgcn_multiply, self._head + operands)


class BlockProduct(NativeProduct):
    """Reads the block where it lies."""

    def __init__(self, context: Context, block: Block) -> None:
        super().__init__(context, block)
        self._block, self._copies = block, Operands()
        self._head = BLOCK.pack(*self._copies.block(block))

    def _run(self, operands: bytes, width: int) -> None:
        rows, columns = self._shape
        entries = self._block.num_entries
        if width > 64 and entries > 64 * max(rows, columns) and min(entries, columns * width) > _LEAST_TILED_WORK:
            LayoutProduct(self._context, self._block, None, None)._run(operands, width)
        else:
            self._context.run(self._context.library.dgcn_multiply_block, self._head + operands)
