"""Turns tensors into the requests of kernels/api.h. The library trusts the sizes, so all are checked here."""

from __future__ import annotations

from struct import Struct
from typing import Any

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels.base import Block, DropoutMask
from dgcn.kernels.noise import dropout_terms, mix_key

_MATRIX, _BLOCK, _EPILOGUE = "Q3q", "3Q3q", "QqQQqqdQqd"
PREPARE = Struct(f"{_BLOCK}3Q")
SELECT = Struct(f"{_BLOCK}QqQq3Q")
TRANSPOSE = Struct(f"{_BLOCK}3Q")
USED_COLUMNS = Struct(f"{_BLOCK}QqQ")
LAYOUT = Struct("Q")
BLOCK = Struct(_BLOCK)
MULTIPLY = Struct(f"{_MATRIX * 2}QQqQQ")
"""Stands between a LAYOUT or a BLOCK, and an EPILOGUE."""
EPILOGUE = Struct(_EPILOGUE)
LINEAR = Struct(f"{_MATRIX * 2}Qqq{_EPILOGUE}")
GRADIENTS = Struct(f"{_MATRIX * 2}QQ")
COLUMN_SUM = Struct(f"{_MATRIX}Q")
MOVE_ROWS = Struct(f"{_MATRIX * 2}QQ")
ACTIVATE = Struct(f"{_MATRIX * 2}{_EPILOGUE}")
CROSS_ENTROPY = Struct(f"{_MATRIX * 2}QdQ")
QUANTISE = Struct(f"{_MATRIX * 2}qQ")

_NO_DROPOUT = (0, 0, 0, 0, 1.0)
NO_EPILOGUE = EPILOGUE.pack(0, False, *_NO_DROPOUT, 0, 0, 1.0)
_MOST_ROWS = 2**31 - 1


def is_plain(x: Tensor) -> bool:
    """Whether the library can use the matrix where it lies."""
    if x.dtype is not torch.float32 or not x.is_cpu or x.ndim != 2:
        return False
    return x.is_contiguous() or (x.stride(1) == 1 and x.stride(0) >= x.shape[1])


def matrix(x: Tensor) -> tuple[int, int, int, int]:
    rows, width = x.shape
    return x.data_ptr(), rows, width, x.stride(0) if rows > 1 else width


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def check_shape(x: Tensor, shape: tuple[int, ...], role: str) -> None:
    if x.shape != shape:
        raise UsageError(f"{role} must have shape {list(shape)}, not {list(x.shape)}")


class Operands(list[Tensor]):
    """Gives the fields for a request's lesser operands, and keeps converted copies alive while it runs."""

    def vector(self, values: Tensor | None, dtype: torch.dtype, length: int, role: str) -> int:
        if values is None:
            return 0
        if values.shape != (length,):
            raise UsageError(f"{role} must have shape [{length}], not {list(values.shape)}")
        if values.dtype is not dtype or not values.is_cpu or not values.is_contiguous():
            values = values.detach().to("cpu", dtype).contiguous()
            self.append(values)
        return values.data_ptr()

    def rows(self, x: Tensor, width: int) -> tuple[Tensor, int]:
        """The matrix, or a plain copy of it, and its stride."""
        if x.dtype is torch.float32 and x.is_cpu and x.is_contiguous():
            return x, width
        if is_plain(x):
            return x, x.stride(0)
        self.append(x.detach().to("cpu", torch.float32).contiguous())
        return self[-1], width

    def block(self, block: Block) -> tuple[int, ...]:
        rows, columns, entries = block.num_rows, block.num_columns, block.num_entries
        if not (0 <= rows <= _MOST_ROWS and 0 <= columns <= _MOST_ROWS):
            raise UsageError(f"a block has 0 to {_MOST_ROWS} rows and columns, not {rows}×{columns}; use more ranks")
        return (
            self.vector(block.offsets, torch.int64, rows + 1, "a block's offsets"),
            self.vector(block.columns, torch.int32, entries, "a block's columns"),
            self.vector(block.values, torch.float32, entries, "a block's values"),
            rows,
            columns,
            entries,
        )

    def epilogue(
        self,
        shape: tuple[int, int],
        bias: Tensor | None,
        relu: bool,
        mask: DropoutMask | None,
        gate: Tensor | None,
        gate_scale: float,
    ) -> tuple[Any, ...]:
        dropout = _NO_DROPOUT
        if mask is not None:
            threshold, scale = dropout_terms(mask.rate)
            vertices = self.vector(mask.vertices, torch.int64, shape[0], "the dropout mask's vertices")
            dropout = vertices, mix_key(mask.key), threshold, mask.first_feature, scale
        gating = 0, 0
        if gate is not None:
            check_shape(gate, shape, "the gate")
            gate, stride = self.rows(gate, shape[1])
            gating = gate.data_ptr(), stride
        return self.vector(bias, torch.float32, shape[1], "the bias"), relu, *dropout, *gating, gate_scale
