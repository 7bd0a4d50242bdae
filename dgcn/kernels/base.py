"""The local operations that a back end provides.

Dense operands are 2D with unit stride along a row. Tall ones may be float32 or bfloat16; sums are float32 either way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels.attention import Attention, EdgeMask, Softmax


@dataclass(frozen=True)
class Block:
    """A sparse matrix as CSR, on its kernel's device. Columns may repeat within a row, in any order.

    Args:
        offsets: int64 `[rows + 1]`; row i has the entries from `offsets[i]` up to `offsets[i + 1]`.
        columns: int32 `[entries]`.
        values: float32 `[entries]`, or None for ones.
        num_columns: the matrix's width.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor | None
    num_columns: int

    @property
    def num_rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_entries(self) -> int:
        return len(self.columns)

    def to(self, device: torch.device) -> Block:
        values = None if self.values is None else self.values.to(device)
        return Block(self.offsets.to(device), self.columns.to(device), values, self.num_columns)

    def entry_rows(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.num_entries)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """A block for work that is no product, in an order that suits the caches. Its values count repeats of an entry."""

    block: Block
    rows: Tensor
    """int64: for each row of the block, that of the matrices. A permutation, like `columns`."""
    columns: Tensor

    @cached_property
    def spans(self) -> list[tuple[slice, slice]]:
        """Ranges of rows with their entries, few enough for a value of each to stay in a CPU's cache, or to be small
        beside a GPU's memory."""
        offsets = self.block.offsets
        starts = torch.arange(0, self.block.num_entries, 1 << 13 if offsets.is_cpu else 1 << 19, device=offsets.device)
        cuts = sorted({0, *torch.searchsorted(offsets, starts).tolist(), self.block.num_rows})
        bounds = zip(pairwise(cuts), pairwise(offsets[cuts].tolist()), strict=True)
        return [(slice(*rows), slice(*entries)) for rows, entries in bounds]


@dataclass(frozen=True)
class DropoutMask:
    """Drops element (i, f) with probability `rate`, decided by (key, vertices[i], first_feature + f) alone."""

    rate: float
    key: Tensor
    """An int64 scalar, so that a captured step can be replayed with another."""
    vertices: Tensor
    """int64 [rows]."""
    first_feature: int = 0


@dataclass(frozen=True)
class Epilogue:
    """Element-wise work that rides on a last pass: the ReLU mask, bias, addend, ReLU and dropout, in that order."""

    bias: Tensor | None = None
    relu: bool = False
    dropout: DropoutMask | None = None
    """Survivors are scaled by 1 / (1 − rate)."""
    relu_mask: Tensor | None = None
    """The output of an earlier ReLU. Elements are zeroed where it is not positive, and scaled elsewhere."""
    relu_mask_scale: float = 1.0
    addend: Tensor | None = None
    """A matrix of the result's shape, which the result must not overlap."""

    def backward(self, output: Tensor | None) -> Epilogue:
        """What takes a gradient back through ReLU and dropout. It needs their `output` only if there is a ReLU."""
        if not self.relu:
            return Epilogue(dropout=self.dropout)
        # A dropped element is zero like a rectified one, so the output alone says where the gradient passes.
        return Epilogue(relu_mask=output, relu_mask_scale=1 / (1 - self.dropout.rate) if self.dropout else 1.0)

    def part(self, rows: slice = slice(None), columns: slice = slice(0, None)) -> Epilogue:
        """The same work on a submatrix."""
        dropout = self.dropout
        if dropout is not None:
            dropout = DropoutMask(
                dropout.rate, dropout.key, dropout.vertices[rows], dropout.first_feature + columns.start
            )
        bias = None if self.bias is None else self.bias[columns]
        relu_mask, addend = (None if x is None else x[rows, columns] for x in (self.relu_mask, self.addend))
        return Epilogue(bias, self.relu, dropout, relu_mask, self.relu_mask_scale, addend)

    def __bool__(self) -> bool:
        return self.relu or any(step is not None for step in (self.bias, self.dropout, self.relu_mask, self.addend))


@dataclass(frozen=True)
class Norm:
    """(x − mean) / √(variance + eps) · weight + bias."""

    weight: Tensor
    bias: Tensor
    eps: float
    moments: Tensor | None = None
    """float32 [2, width]: each column's mean and variance. Without them, each row goes by its own."""


@dataclass(frozen=True)
class Scales:
    """The vectors that turn a matrix B into diag(left)·B·diag(right) + diag(diagonal). None leaves its term out."""

    left: Tensor | None = None
    right: Tensor | None = None
    diagonal: Tensor | None = None
    diagonal_rows: Tensor | None = None
    """For each row of the result, the operand's row that the diagonal term takes, or −1; None if they coincide."""


NO_EPILOGUE, NO_SCALES = Epilogue(), Scales()


class Product(Protocol):
    """A block in the layout that a back end multiplies fastest."""

    def multiply(self, x: Tensor, out: Tensor, scales: Scales = ..., epilogue: Epilogue = ..., add: bool = ...) -> None:
        """out = epilogue(scaled block·x), with `out` itself as a further term if `add`. Repeatable bit for bit.

        `out` must not overlap `x` or the ReLU mask.
        """


class NeighbourKernel(Protocol):
    """The work on a block's entries that is no product. It takes and gives float32, and keeps nothing for an entry."""

    def attend(self, neighbours: Neighbours, attention: Attention, tilted: bool) -> Softmax:
        """Each row's softmax over its entries."""

    def gradients(
        self, neighbours: Neighbours, attention: Attention, gradient: Tensor, statistics: Tensor, *, by_source: bool
    ) -> tuple[Tensor, Tensor]:
        """By source, on the transposed block: of the keys and the values. Otherwise the first is that of the queries,
        for which an additive score has `Softmax.tilted` instead. A rectified score's lack the factor of its vector.

        `statistics` is `[rows, 3·heads]`, of the softmax over all blocks: peaks, 1 / totals, and gradient·result.
        """

    def maximum(self, neighbours: Neighbours, x: Tensor) -> Tensor:
        """Of each row's neighbours in x, column by column; −∞ if it has none."""

    def sum_ties(self, neighbours: Neighbours, own: Tensor, other: Tensor, terms: Tensor | None) -> Tensor:
        """Element (i, f) sums terms[j, f], or ones, over the entries (i, j) with other[j, f] == own[i, f]."""


class Kernel(Protocol):
    """Nothing here is recorded by autograd. Index tensors are int64, and scales are float32 vectors."""

    name: str
    device: torch.device
    description: str
    """For people: the instruction set in use, or why the slower back end was taken."""

    @property
    def on_neighbours(self) -> NeighbourKernel: ...

    def prepare(self, block: Block, row_keys: Tensor | None = None, column_keys: Tensor | None = None) -> Product:
        """The keys (int32) are hints: rows and columns with near keys share many entries."""

    def wrap(self, block: Block, *, ordered: bool = True) -> Product:
        """For a block that is used once. If it is `ordered`, with ascending, distinct columns in each row: no copy."""

    def select(self, block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
        """The given rows, with column c renamed `column_map[c]` (int32) and dropped where that is −1, in order."""

    def transpose(self, block: Block) -> Block:
        """Columns ascend within each row of the result."""

    def used_columns(self, block: Block, rows: Tensor | None) -> Tensor:
        """bool [num_columns]: the columns with an entry in the given rows."""

    def thin(self, block: Block, mask: EdgeMask) -> Block:
        """The entries that the mask keeps, in order."""

    def sample(self, block: Block, left: Tensor, right: Tensor) -> Tensor:
        """float32 [entries]: left[i]·right[j] for each entry (i, j), from float32 matrices. It holds no row for one."""

    def contains(self, block: Block, sought: Block) -> Tensor:
        """bool [entries of sought]: those that are also entries of the block, whose columns ascend in each row."""

    def keep_best(self, best: Tensor, scores: Tensor, ids: Tensor, known: Block, first_column: int) -> None:
        """Keep each row of `best` the largest ranking keys so far, in falling order.

        `scores` has a column for each of the candidates `ids`, which are columns `first_column` onwards of `known`.
        A candidate does not count in a row where `known` has an entry for it. Those entries ascend.
        """

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An uninitialised, contiguous matrix on the kernel's device, in memory already mapped where possible."""

    def take_rows(self, x: Tensor, index: Tensor | None, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        """(diag(scale)·x)[index], in `out` or a new matrix. None means every row, or no scaling."""

    def add_rows(self, out: Tensor, index: Tensor | None, rows: Tensor, scale: Tensor | None) -> None:
        """out[index] += diag(scale[index])·rows, for an index without repeats."""

    def linear(self, x: Tensor, weight: Tensor, epilogue: Epilogue = ..., out: Tensor | None = None) -> Tensor:
        """epilogue(x·weightᵀ) for a tall x, in `out` or a new matrix. The weight is small, and may have any strides."""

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

    def activate(self, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        """out = epilogue(x). `out` may be `x`."""

    def column_moments(self, x: Tensor) -> Tensor:
        """float64 [2, width]: the sums of the values and of their squares. A large mean does not drown the variance."""

    def normalise(self, x: Tensor, norm: Norm, activation: Epilogue) -> Tensor:
        """activation(norm(x)) in a new matrix. The activation has only ReLU and dropout."""

    def norm_gradients(
        self,
        gradient: Tensor,
        x: Tensor,
        norm: Norm,
        activation: Epilogue,
        out: Tensor | None = None,
        means: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """Back through `normalise`. Returns float32 [2, width], the gradients of the weight and of the bias.

        `out` gets that of x, plus `addend`. If the norm's moments are those of a batch, and not constants, it needs
        `means`: what this returns for the whole batch, divided by its rows.
        """

    def quantise_rows(self, x: Tensor, bits: int, key: Tensor) -> Tensor:
        """uint8 [rows, packed_row_bytes(width, bits)]: each row's scale and its stochastically rounded levels."""

    def dequantise_rows(self, packed: Tensor, width: int, bits: int, out: Tensor | None = None) -> Tensor:
        """An unbiased estimate of the rows given to `quantise_rows`."""


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward that autograd cannot follow. Torch's `once_differentiable` lets its result pass for a constant."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("fused layers and losses have no second derivatives; for create_graph=True, use PyG's own")
        return backward(*args)

    return checked


def row_major(x: Tensor) -> Tensor:
    """x as kernels take it. Autograd hands out expanded and transposed gradients."""
    if x.stride(1) == 1 and x.stride(0) >= x.shape[1]:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def check_shape(x: Tensor, shape: tuple[int, ...], role: str) -> None:
    if x.shape != shape:
        raise UsageError(f"{role} must have shape {list(shape)}, not {list(x.shape)}")


def check_product(shape: tuple[int, int], x: Tensor, out: Tensor) -> None:
    """For a block of that shape."""
    rows, columns = shape
    if x.ndim != 2 or x.shape[0] != columns or out.shape != (rows, x.shape[1]):
        raise UsageError(f"a {rows}×{columns} block cannot multiply {list(x.shape)} into {list(out.shape)}")


def check_weight(weight: Tensor, x: Tensor) -> None:
    if weight.ndim != 2 or weight.shape[1] != x.shape[1]:
        raise UsageError(f"a weight of shape {list(weight.shape)} cannot take rows of {x.shape[1]} features")
