"""The products in which the result stays put: C[i, j] = Σ_k A[i, k]·B[k, j], one stage for each k."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from dgcn.classic.matrices import Cuts, DenseMatrix, SparseMatrix, even_cuts, span
from dgcn.comm import Communicator, gather_json
from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.kernels import Block, Kernel, make_kernel
from dgcn.summa import swap

Part = TypeVar("Part")


class Summa:
    """Distributed float32 matrix algebra on a square grid, outside autograd. Everything but `dense` is collective.

    Each broadcast ends before the next begins, so one group is busy at a time, as NCCL requires.

    Args:
        grid: a square one, from `dgcn.start`.
        kernel: as `--kernel`.
    """

    def __init__(self, grid: Grid, kernel: Kernel | str = "auto") -> None:
        if grid.shape.rows != grid.shape.columns:
            raise UsageError(f"classic SUMMA needs a square grid, not {grid.shape}; the stationary schedule takes any")
        self.grid = grid
        self.side = grid.shape.rows
        self.kernel = make_kernel(kernel, grid.device) if isinstance(kernel, str) else kernel
        self._partners = grid.transpose_group

    def dense(self, whole: Tensor) -> DenseMatrix:
        """This rank's block of the matrix `whole`, which every rank has."""
        rows, columns = self._cut(whole)
        block = whole.detach()[span(rows, self.grid.row), span(columns, self.grid.column)]
        return DenseMatrix(block.to(self.grid.device, torch.float32).contiguous(), rows, columns)

    def sparse(self, whole: Tensor) -> SparseMatrix:
        """This rank's block of the matrix `whole`, which every rank has, in any of torch's layouts."""
        rows, columns = self._cut(whole)
        entries = whole.detach().cpu().to_sparse_coo().coalesce()
        first = span(rows, self.grid.row).start, span(columns, self.grid.column).start
        height, width = rows[self.grid.row], columns[self.grid.column]
        row, column = entries.indices() - torch.tensor(first)[:, None]
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        offsets = torch.searchsorted(row[inside], torch.arange(height + 1))
        block = Block(offsets, column[inside].int(), entries.values()[inside].float(), width)
        return self.sparse_from_block(block, rows, columns)

    def sparse_from_block(self, block: Block, rows: Cuts, columns: Cuts) -> SparseMatrix:
        """The matrix made of each rank's own `block`, where `rows` and `columns` are the blocks' sizes."""
        entries = gather_json(self.grid.row_group, block.num_entries)
        return SparseMatrix(block.to(self.grid.device), rows, columns, tuple(entries))

    def gather(self, x: DenseMatrix) -> Tensor:
        """The whole of `x`, on every rank."""
        grid = self.grid
        stripe = torch.cat([self._along_row(x, stage) for stage in range(self.side)], 1)
        return torch.cat(
            [
                self._broadcast(stripe, (height, stripe.shape[1]), grid.column_group, stage, "column broadcast")
                for stage, height in enumerate(x.rows)
            ]
        )

    def sparse_product(self, a: SparseMatrix, x: DenseMatrix) -> DenseMatrix:
        """`a`·`x`. Stage k broadcasts a[i, k] along the rows and x[k, j] along the columns."""
        _require_match(a.columns, x.rows)
        out = self.kernel.empty(a.rows[self.grid.row], x.columns[self.grid.column])
        for stage in range(self.side):
            block = self._sparse_along_row(a, stage)
            operand = self._along_column(x, stage)
            with self.grid.timer.phase("sparse product"):
                if out.numel():
                    self.kernel.wrap(block).multiply(operand.contiguous(), out, add=stage > 0)
        return DenseMatrix(out, a.rows, x.columns)

    def dense_product(self, a: DenseMatrix, b: DenseMatrix) -> DenseMatrix:
        """`a`·`b`. Stage k broadcasts a[i, k] along the rows and b[k, j] along the columns."""
        _require_match(a.columns, b.rows)
        out = a.block.new_zeros(a.rows[self.grid.row], b.columns[self.grid.column])
        for stage in range(self.side):
            left, right = self._along_row(a, stage), self._along_column(b, stage)
            with self.grid.timer.phase("dense product"):
                if a.column_major and left.numel() and right.numel():
                    out += self.kernel.weight_gradient(left.t(), right.contiguous())
                else:
                    out.addmm_(left, right)
        return DenseMatrix(out, a.rows, b.columns)

    def replicated_product(self, x: DenseMatrix, weight: Tensor) -> DenseMatrix:
        """`x`·`weight` for a small weight that every rank has. Stage k broadcasts x[i, k] along the rows."""
        columns = self._cut(weight)[1]
        if len(weight) != sum(x.columns):
            raise UsageError(f"cannot multiply {sum(x.columns)} columns by {len(weight)} rows")
        panel = weight.detach()[:, span(columns, self.grid.column)].to(x.block)
        out = None
        for stage in range(self.side):
            left, right = self._along_row(x, stage), panel[span(x.columns, stage)]
            with self.grid.timer.phase("dense product"):
                if left.numel() and right.numel():
                    term = self.kernel.linear(left.contiguous(), right.t())
                    out = term if out is None else out.add_(term)
        return DenseMatrix(x.block.new_zeros(len(x.block), panel.shape[1]) if out is None else out, x.rows, columns)

    def transpose(self, x: DenseMatrix) -> DenseMatrix:
        """`x`ᵀ, by one exchange between ranks (i, j) and (j, i)."""
        block = x.block
        if self._partners.size > 1:
            with self.grid.timer.phase("transpose"):
                shape = x.rows[self.grid.column], x.columns[self.grid.row]
                block = self.kernel.empty(*(shape[::-1] if x.column_major else shape))
                sizes = [self._for_partner(tensor.numel(), 0) for tensor in (block, x.block)]
                self._partners.all_to_all(block.view(-1), x.stored.view(-1), *sizes, kind="activations").wait()
                block = block.t() if x.column_major else block
        return DenseMatrix(block.t(), x.columns, x.rows, not x.column_major)

    def sparse_transpose(self, a: SparseMatrix) -> SparseMatrix:
        """`a`ᵀ, by one exchange between ranks (i, j) and (j, i)."""

        def exchange(part: Tensor) -> Tensor:
            return swap(self._for_partner(part, part[:0]), self._partners)

        with self.grid.timer.phase("transpose"):
            block = self.kernel.transpose(a.block)
            if self._partners.size > 1:
                offsets, columns = exchange(block.offsets), exchange(block.columns)
                values = None if block.values is None else exchange(block.values)
                block = Block(offsets, columns, values, a.rows[self.grid.column])
            return self.sparse_from_block(block, a.columns, a.rows)

    def _cut(self, whole: Tensor) -> tuple[Cuts, Cuts]:
        if whole.dim() != 2:
            raise UsageError(f"a matrix has two dimensions, not shape {list(whole.shape)}")
        return even_cuts(whole.shape[0], self.side), even_cuts(whole.shape[1], self.side)

    def _for_partner(self, theirs: Part, own: Part) -> list[Part]:
        return [own, theirs] if self._partners.rank == 0 else [theirs, own]

    def _along_row(self, x: DenseMatrix, stage: int) -> Tensor:
        """X[i, stage]."""
        shape = x.rows[self.grid.row], x.columns[stage]
        return self._broadcast_block(x, shape, self.grid.row_group, stage, "row broadcast")

    def _along_column(self, x: DenseMatrix, stage: int) -> Tensor:
        """X[stage, j]."""
        shape = x.rows[stage], x.columns[self.grid.column]
        return self._broadcast_block(x, shape, self.grid.column_group, stage, "column broadcast")

    def _broadcast_block(
        self, x: DenseMatrix, shape: tuple[int, int], group: Communicator, root: int, phase: str
    ) -> Tensor:
        if x.column_major:
            return self._broadcast(x.block.t(), (shape[1], shape[0]), group, root, phase).t()
        return self._broadcast(x.block, shape, group, root, phase)

    def _broadcast(self, own: Tensor, shape: tuple[int, int], group: Communicator, root: int, phase: str) -> Tensor:
        if group.size == 1:
            return own.contiguous()
        with self.grid.timer.phase(phase):
            tensor = own.contiguous() if group.rank == root else self.kernel.empty(*shape)
            group.broadcast(tensor, root, kind="activations").wait()
        return tensor

    def _sparse_along_row(self, a: SparseMatrix, stage: int) -> Block:
        """A[i, stage], with its indices as the integers that they are."""
        block, group = a.block, self.grid.row_group
        if group.size == 1:
            return block
        with self.grid.timer.phase("adjacency broadcast"):
            if group.rank != stage:
                columns = self.kernel.empty(1, a.entries[stage], torch.int32).view(-1)
                values = None if block.values is None else self.kernel.empty(1, len(columns)).view(-1)
                block = Block(torch.empty_like(block.offsets), columns, values, a.columns[stage])
            parts = [part for part in (block.offsets, block.columns, block.values) if part is not None]
            for work in [group.broadcast(part, stage, kind="adjacency") for part in parts]:
                work.wait()
        return block


def _require_match(columns: Cuts, rows: Cuts) -> None:
    if columns != rows:
        raise UsageError(f"cannot multiply {sum(columns)} columns, cut {columns}, by {sum(rows)} rows, cut {rows}")
