"""The local operations that a back end provides. Dense operands are 2D with unit stride along a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """A sparse matrix as CSR, on the CPU. Columns may repeat within a row, in any order."""

    offsets: Tensor
    """int64 [rows + 1]."""
    columns: Tensor
    """int32 [entries]."""
    values: Tensor | None
    """float32 [entries]; None means ones."""
    num_columns: int

    @property
    def num_rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_entries(self) -> int:
        return len(self.columns)


@dataclass(frozen=True)
class DropoutMask:
    """Drops element (i, f) with probability `rate`, decided by (key, vertices[i], first_feature + f) alone."""

    rate: float
    key: int
    """In [0, 2^63)."""
    vertices: Tensor
    """int64 [rows]."""
    first_feature: int = 0


class Product(Protocol):
    """A block B in the layout that a back end multiplies fastest."""

    def multiply(
        self,
        x: Tensor,
        out: Tensor,
        *,
        column_scale: Tensor | None = None,
        row_scale: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """out = diag(row_scale)·B·diag(column_scale)·x, or out += that. Repeatable bit for bit."""


class Kernel(Protocol):
    """Nothing here is recorded by autograd. Index tensors are int64, and scales are float32 vectors."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """For people: the instruction set in use, or why the slower back end was taken."""

    def prepare(self, block: Block, row_keys: Tensor | None = None, column_keys: Tensor | None = None) -> Product:
        """The keys (int32) are hints: rows and columns with near keys share many entries."""

    def select(self, block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
        """The given rows, with column c renamed `column_map[c]` (int32) and dropped where that is −1."""

    def transpose(self, block: Block) -> Block: ...

    def used_columns(self, block: Block, rows: Tensor | None) -> Tensor:
        """bool [num_columns]: the columns with an entry in the given rows."""

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An uninitialised matrix on the kernel's device, from memory that is already mapped where possible."""

    def take_rows(self, x: Tensor, index: Tensor | None, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        """(diag(scale)·x)[index], in `out` or a new matrix. None means every row, or no scaling."""

    def add_rows(self, out: Tensor, index: Tensor | None, rows: Tensor, scale: Tensor | None) -> None:
        """out[index] += diag(scale[index])·rows, for an index without repeats."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """x·weightᵀ + bias for a tall x. The weight is small, and may have any strides."""

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        """gradientᵀ·x for two tall matrices."""

    def activate(self, x: Tensor, out: Tensor, *, relu: bool, mask: DropoutMask | None) -> None:
        """out = dropout(relu(x)), survivors scaled by 1/(1 − rate). `out` may be `x`."""

    def relu_backward(self, gradient: Tensor, activated: Tensor, scale: float, out: Tensor) -> None:
        """out = scale·gradient where activated > 0, and 0 elsewhere. `out` may be `gradient`."""

    def quantise_rows(self, x: Tensor, bits: int, key: int) -> Tensor:
        """uint8 [rows, packed_row_bytes(width, bits)]: each row's scale and its stochastically rounded levels."""

    def dequantise_rows(self, packed: Tensor, width: int, bits: int, out: Tensor | None = None) -> Tensor:
        """An unbiased estimate of the rows given to `quantise_rows`."""


def packed_row_bytes(width: int, bits: int) -> int:
    return 4 + -(-width * bits // 8)
