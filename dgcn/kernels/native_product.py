"""The native sparse product."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels.base import Block, DropoutMask
from dgcn.kernels.native_library import Context
from dgcn.kernels.native_requests import BLOCK, EPILOGUE, LAYOUT, MULTIPLY, NO_EPILOGUE, PREPARE, Operands

_CACHED_FLOATS = 1 << 20


def is_small(block: Block) -> bool:
    """Whether packing the operand would cost more than the cache misses that it saves."""
    most_entries = 1 << 19 if block.num_entries < 24 * block.num_columns else 1 << 17
    return block.num_entries <= most_entries and block.num_columns <= 1 << 15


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
        # On a tiny graph these lines take longer than the product, so they avoid calls where they can.
        rows, columns = self._shape
        given, shape = x.shape, out.shape
        if len(given) != 2 or given[0] != columns or shape != (rows, given[1]):
            raise UsageError(f"a {rows}×{columns} block cannot multiply {list(given)} into {list(shape)}")
        operands, width = Operands(), given[1]
        x, x_stride = operands.rows(x, width)
        total, total_stride = operands.rows(out, width)
        epilogue = NO_EPILOGUE
        if relu or bias is not None or mask is not None or gate is not None:
            epilogue = EPILOGUE.pack(*operands.epilogue((rows, width), bias, relu, mask, gate, gate_scale))
        before = after = operands.vector(column_scale, torch.float32, columns, "the column scale")
        if row_scale is not column_scale or rows != columns:
            after = operands.vector(row_scale, torch.float32, rows, "the row scale")
        factors = 0 if diagonal is None else operands.vector(diagonal, torch.float32, rows, "the diagonal")
        own = 0 if diagonal_rows is None else operands.vector(diagonal_rows, torch.int64, rows, "the diagonal's rows")
        source, target = x.data_ptr(), total.data_ptr()
        request = MULTIPLY.pack(
            source, columns, width, x_stride, target, rows, width, total_stride, before, after, accumulate, factors, own
        )
        self._run(request + epilogue, width)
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
    """Reads the block where it lies, unless one product is wide and dense enough to repay a layout."""

    def __init__(self, context: Context, block: Block) -> None:
        super().__init__(context, block)
        self._block, self._copies = block, Operands()
        self._is_dense = not is_small(block) and block.num_entries > 64 * max(self._shape)
        self._head = BLOCK.pack(*self._copies.block(block))

    def _run(self, operands: bytes, width: int) -> None:
        if width > 64 and self._is_dense and self._shape[1] * width > _CACHED_FLOATS:
            LayoutProduct(self._context, self._block, None, None)._run(operands, width)
        else:
            self._context.run(self._context.library.dgcn_multiply_block, self._head + operands)
