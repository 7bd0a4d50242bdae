"""The local operations that a back end provides. Dense operands are 2D with unit stride along a row."""

from __future__ import annotations

from dataclasses import dataclass, replace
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

    def rows(self, span: slice) -> DropoutMask:
        return replace(self, vertices=self.vertices[span])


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
        diagonal: Tensor | None = None,
        diagonal_rows: Tensor | None = None,
        bias: Tensor | None = None,
        relu: bool = False,
        mask: DropoutMask | None = None,
        gate: Tensor | None = None,
        gate_scale: float = 1.0,
    ) -> None:
        """out = diag(row_scale)·B·diag(column_scale)·x, or out += that. Repeatable bit for bit.

        With `diagonal` (float32 [rows]), row i also gains diagonal[i]·x[diagonal_rows[i]], untouched by the two scales.
        `diagonal_rows` defaults to i, and is −1 for a row without the term. The remaining options then apply to the
        whole sum as in `Kernel.linear`. `out` must not overlap `x` or `gate`.
        """


class Kernel(Protocol):
    """Nothing here is recorded by autograd. Index tensors are int64, and scales are float32 vectors."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """For people: the instruction set in use, or why the slower back end was taken."""

    def prepare(self, block: Block, row_keys: Tensor | None = None, column_keys: Tensor | None = None) -> Product:
        """The keys (int32) are hints: rows and columns with near keys share many entries."""

    def wrap(self, block: Block) -> Product:
        """For a block that is used once: no copy. It lies on the kernel's device, with ascending, distinct columns."""

    def select(self, block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
        """The given rows, with column c renamed `column_map[c]` (int32) and dropped where that is −1, in order."""

    def transpose(self, block: Block) -> Block:
        """Columns ascend within each row of the result."""

    def used_columns(self, block: Block, rows: Tensor | None) -> Tensor:
        """bool [num_columns]: the columns with an entry in the given rows."""

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An uninitialised matrix on the kernel's device, from memory that is already mapped where possible."""

    def take_rows(self, x: Tensor, index: Tensor | None, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        """(diag(scale)·x)[index], in `out` or a new matrix. None means every row, or no scaling."""

    def add_rows(self, out: Tensor, index: Tensor | None, rows: Tensor, scale: Tensor | None) -> None:
        """out[index] += diag(scale[index])·rows, for an index without repeats."""

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        relu: bool = False,
        mask: DropoutMask | None = None,
        gate: Tensor | None = None,
        gate_scale: float = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """x·weightᵀ + bias for a tall x, in `out` or a new matrix. The weight is small, and may have any strides.

        In the same pass come `activate` with `relu` and `mask`, then `relu_backward` with `gate` as the activated
        matrix and `gate_scale` as the scale.
        """

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        """gradientᵀ·x for two tall matrices."""

    def linear_gradients(self, gradient: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """`weight_gradient(gradient, x)` and `column_sum(gradient)` in one pass."""

    def column_sum(self, x: Tensor) -> Tensor:
        """float32 [width]."""

    def cross_entropy(self, logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The softmax cross-entropy summed over rows (a float32 scalar), and the gradient of `scale` times that sum.

        A row with a negative label adds nothing and has a zero gradient.
        """

    def activate(self, x: Tensor, out: Tensor, *, relu: bool, mask: DropoutMask | None) -> None:
        """out = dropout(relu(x)), survivors scaled by 1/(1 − rate). `out` may be `x`."""

    def relu_backward(self, gradient: Tensor, activated: Tensor, scale: float, out: Tensor) -> None:
        """out = scale·gradient where activated > 0, and 0 elsewhere. `out` may be `gradient`."""

    def quantise_rows(self, x: Tensor, bits: int, key: int) -> Tensor:
        """uint8 [rows, packed_row_bytes(width, bits)]: each row's scale and its stochastically rounded levels."""

    def dequantise_rows(self, packed: Tensor, width: int, bits: int, out: Tensor | None = None) -> Tensor:
        """An unbiased estimate of the rows given to `quantise_rows`."""
