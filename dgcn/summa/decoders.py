"""From the rows of a block's two ends to a score for each entry, or for each pair of a row and a column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from dgcn.kernels import Block, DropoutMask, Epilogue, Kernel, row_major
from dgcn.kernels.base import first_order
from dgcn.kernels.blocks import one_in_each_row
from dgcn.layout import KEPT_DECODER_BYTES
from dgcn.summa.pairs import PairGrid

_CPU_CHUNK_FLOATS, _GPU_CHUNK_FLOATS = 1 << 20, 1 << 26


class Decoder(Protocol):
    """Neither call communicates."""

    def of_entries(self, grid: PairGrid, block: Block, targets: Tensor, sources: Tensor) -> Tensor:
        """float32 [entries], recorded by autograd."""

    def of_all(self, kernel: Kernel, sources: Tensor, targets: Tensor) -> Tensor:
        """float32 [sources, targets], outside autograd."""


class DotProduct:
    def of_entries(self, grid: PairGrid, block: Block, targets: Tensor, sources: Tensor) -> Tensor:
        return _Sample.apply(grid, block, targets, sources)

    def of_all(self, kernel: Kernel, sources: Tensor, targets: Tensor) -> Tensor:
        # `linear` is for one small weight, which it would pack again for each tile.
        return torch.mm(sources, targets.t(), out=kernel.empty(len(sources), len(targets)))


class _Sample(torch.autograd.Function):
    """A sampled dense product, whose backward is two sparse products."""

    @staticmethod
    def forward(ctx: Any, grid: PairGrid, block: Block, targets: Tensor, sources: Tensor) -> Tensor:
        ctx.grid, ctx.block = grid, block
        ctx.save_for_backward(targets := row_major(targets), sources := row_major(sources))
        with grid.timer.phase("decoder"):
            return grid.kernel.sample(block, targets, sources)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor]:
        (targets, sources), kernel = ctx.saved_tensors, ctx.grid.kernel
        with ctx.grid.timer.phase("decoder"):
            block = replace(ctx.block, values=gradient.contiguous())
            return None, None, _product(kernel, block, sources), _product(kernel, kernel.transpose(block), targets)


@dataclass(frozen=True)
class Perceptron:
    """dropout(relu((target ⊙ source)·weightᵀ + bias))·last_weightᵀ + last_bias."""

    weight: Tensor
    bias: Tensor
    last_weight: Tensor
    last_bias: Tensor
    rate: float = 0.0
    key: Tensor | None = None
    """With the ids of a pair's ends, it decides the pair's dropout."""

    def of_entries(self, grid: PairGrid, block: Block, targets: Tensor, sources: Tensor) -> Tensor:
        weights = self.weight, self.bias, self.last_weight, self.last_bias
        return _Perceive.apply(self, grid, block, torch.is_grad_enabled(), targets, sources, *weights)

    def of_all(self, kernel: Kernel, sources: Tensor, targets: Tensor) -> Tensor:
        scores = kernel.empty(len(sources), len(targets))
        for row, source in zip(scores, sources, strict=True):
            hidden = kernel.linear(targets, self.weight * source, Epilogue(self.bias, relu=True))
            kernel.linear(hidden, self.last_weight, Epilogue(self.last_bias), row[:, None])
        return scores


@dataclass(frozen=True)
class _Chunk:
    """Few enough entries for their rows to stay in a CPU's cache."""

    span: slice
    rows: Tensor
    columns: Tensor
    targets: Tensor
    sources: Tensor
    products: Tensor
    epilogue: Epilogue


def _chunks(decoder: Perceptron, grid: PairGrid, block: Block, targets: Tensor, sources: Tensor) -> Iterator[_Chunk]:
    kernel, entry_rows = grid.kernel, block.entry_rows()
    step = max(1, (_CPU_CHUNK_FLOATS if targets.is_cpu else _GPU_CHUNK_FLOATS) // max(decoder.weight.shape))
    for start in range(0, block.num_entries, step):
        span, dropout = slice(start, start + step), None
        rows, columns = entry_rows[span], block.columns[span].long()
        if decoder.key is not None:
            dropout = DropoutMask(decoder.rate, decoder.key, grid.row_ids[rows] << 32 | grid.column_ids[columns])
        ends = kernel.take_rows(targets, rows, None), kernel.take_rows(sources, columns, None)
        products = torch.mul(*ends, out=kernel.empty(*ends[0].shape))
        yield _Chunk(span, rows, columns, *ends, products, Epilogue(decoder.bias, True, dropout))


class _Perceive(torch.autograd.Function):
    """Keeps the hidden layer of only as many entries as a fixed budget holds. Backward computes the others' again."""

    @staticmethod
    def forward(ctx: Any, decoder: Perceptron, grid: PairGrid, block: Block, learns: bool, *tensors: Tensor) -> Tensor:
        kernel, scores = grid.kernel, grid.kernel.empty(block.num_entries, 1)
        ctx.arguments, ctx.kept = (decoder, grid, block), {}
        ctx.save_for_backward(*tensors)
        with grid.timer.phase("decoder"):
            for chunk in _chunks(decoder, grid, block, *map(row_major, tensors[:2])):
                hidden = kernel.linear(chunk.products, decoder.weight, chunk.epilogue)
                kernel.linear(hidden, decoder.last_weight, Epilogue(decoder.last_bias), scores[chunk.span])
                if learns and 4 * chunk.span.start * len(decoder.weight) < KEPT_DECODER_BYTES:
                    ctx.kept[chunk.span.start] = hidden
        return scores.view(-1).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (decoder, grid, block), saved = ctx.arguments, ctx.saved_tensors
        kernel, (targets, sources) = grid.kernel, map(row_major, saved[:2])
        of_targets, of_sources = (kernel.empty(*x.shape).zero_() for x in (targets, sources))
        of_weights = [torch.zeros_like(x) for x in saved[2:]]
        with grid.timer.phase("decoder"):
            for chunk in _chunks(decoder, grid, block, targets, sources):
                upstream = gradient[chunk.span].contiguous().view(-1, 1)
                if (hidden := ctx.kept.pop(chunk.span.start, None)) is None:
                    hidden = kernel.linear(chunk.products, decoder.weight, chunk.epilogue)
                of_hidden = kernel.linear(upstream, decoder.last_weight.t(), chunk.epilogue.backward(hidden))
                # ReLU and dropout leave mostly zeros, which a kernel skips in its second operand.
                terms = kernel.weight_gradient(chunk.products, of_hidden).t(), kernel.column_sum(of_hidden)
                for total, term in zip(of_weights, (*terms, *kernel.linear_gradients(upstream, hidden)), strict=True):
                    total += term
                of_products = kernel.linear(of_hidden, decoder.weight.t())
                _add_by_index(kernel, of_targets, chunk.rows, chunk.sources.mul_(of_products))
                _add_by_index(kernel, of_sources, chunk.columns, chunk.targets.mul_(of_products))
        return None, None, None, None, of_targets, of_sources, *of_weights


def _add_by_index(kernel: Kernel, out: Tensor, index: Tensor, rows: Tensor) -> None:
    """out[index] += rows, for an index with repeats, in an order that is the same in every run."""
    distinct, places = index.unique(return_inverse=True)
    by_place = kernel.transpose(one_in_each_row(places.int(), len(distinct)))
    kernel.add_rows(out, distinct, _product(kernel, by_place, rows), None)


def _product(kernel: Kernel, block: Block, x: Tensor) -> Tensor:
    out = kernel.empty(block.num_rows, x.shape[1])
    kernel.wrap(block, ordered=False).multiply(x, out)
    return out
