"""The kernel interface on the device functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
import triton
from torch import Tensor

from dgcn._util.choices import packed_row_bytes
from dgcn.kernels.attention import Attention, Softmax
from dgcn.kernels.base import (
    NO_EPILOGUE,
    Block,
    Epilogue,
    NeighbourKernel,
    Neighbours,
    Norm,
    Product,
    check_shape,
    check_weight,
)
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_neighbours import TorchNeighbours
from dgcn.kernels.torch_quantiser import check_bits, check_packed
from dgcn.kernels.triton import dense, layout, loss, maxima, norms, pairs, quantiser, softmax
from dgcn.kernels.triton.launcher import Launcher, is_plain
from dgcn.kernels.triton.product import TritonProduct
from dgcn.kernels.triton.rows import move_rows
from dgcn.kernels.triton.tuning import INTERPRETER_TUNING, Tuning

_WIDEST_HEAD = 512
"""That fits a program's registers."""


class TritonKernel(TorchKernel):
    """Works on float32 and bfloat16 rows. Dense work on any other type or layout goes to the torch twin.

    So do the products that cuBLAS already runs on the tensor cores with nothing to fuse: those in bfloat16.
    """

    def __init__(
        self,
        device: torch.device,
        tuning: Tuning | None = None,
        trusts: Callable[[NeighbourKernel], bool] = lambda _: True,
    ) -> None:
        """`trusts` is asked at the first use of attention or a maximum, so that other models need not compile them."""
        self._trusts = trusts
        interpreted = triton.knobs.runtime.interpret
        place = "under its interpreter" if interpreted else f"on {device.type}"
        super().__init__(device, "triton", f"triton {triton.__version__} {place}")
        self._launcher = Launcher(device, tuning or (INTERPRETER_TUNING if interpreted else Tuning()))

    @cached_property
    def on_neighbours(self) -> NeighbourKernel:
        own = _TritonNeighbours(self._launcher)
        return own if self._trusts(own) else TorchNeighbours()

    def prepare(self, block: Block, row_keys: Tensor | None = None, column_keys: Tensor | None = None) -> Product:
        ordered = layout.ordered(block, row_keys, column_keys, self._launcher.tuning)
        return TritonProduct(self._launcher, ordered, block.num_columns)

    def wrap(self, block: Block, *, ordered: bool = True) -> Product:
        return TritonProduct(self._launcher, layout.in_place(block, self._launcher.tuning), block.num_columns)

    @torch.no_grad()
    def sample(self, block: Block, left: Tensor, right: Tensor) -> Tensor:
        check_shape(left, (block.num_rows, left.shape[1]), "the rows' vectors")
        check_shape(right, (block.num_columns, left.shape[1]), "the columns' vectors")
        return pairs.sample(self._launcher, block, left, right)

    def take_rows(self, x: Tensor, index: Tensor | None, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        if not is_plain(x, out):
            return super().take_rows(x, index, scale, out)
        if out is None:
            out = self.empty(len(x if index is None else index), x.shape[1], x.dtype)
        move_rows(self._launcher, x, out, index, scale)
        return out

    def add_rows(self, out: Tensor, index: Tensor | None, rows: Tensor, scale: Tensor | None) -> None:
        if not is_plain(rows, out):
            return super().add_rows(out, index, rows, scale)
        move_rows(self._launcher, rows, out, index, scale, add=True)

    def activate(self, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        if not is_plain(x, out):
            return super().activate(x, out, epilogue)
        move_rows(self._launcher, x, out, epilogue=epilogue)

    @torch.no_grad()
    def linear(self, x: Tensor, weight: Tensor, epilogue: Epilogue = NO_EPILOGUE, out: Tensor | None = None) -> Tensor:
        check_weight(weight, x)
        if not is_plain(x, out) or (x.dtype == torch.bfloat16 and not replace(epilogue, bias=None)):
            return super().linear(x, weight, epilogue, out)
        if out is None:
            out = self.empty(len(x), len(weight), x.dtype)
        dense.linear(self._launcher, x, weight, epilogue, out)
        return out

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        if not (is_plain(gradient, x) and gradient.dtype == x.dtype == torch.float32):
            return super().weight_gradient(gradient, x)
        return dense.weight_gradient(self._launcher, gradient, x)

    def cross_entropy(self, logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if not is_plain(logits) or logits.numel() == 0:
            return super().cross_entropy(logits, labels, scale)
        return loss.cross_entropy(self._launcher, logits, labels, scale)

    def normalise(self, x: Tensor, norm: Norm, activation: Epilogue) -> Tensor:
        if not self._holds_rows_of(x):
            return super().normalise(x, norm, activation)
        return norms.normalise(self._launcher, x, norm, activation)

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
        if not (self._holds_rows_of(x) and is_plain(out)):
            return super().norm_gradients(gradient, x, norm, activation, out, means, addend)
        return norms.gradients(self._launcher, gradient, x, norm, activation, out, means, addend)

    def _holds_rows_of(self, x: Tensor) -> bool:
        return is_plain(x) and 0 < x.shape[1] <= self._launcher.tuning.elements

    def quantise_rows(self, x: Tensor, bits: int, key: Tensor) -> Tensor:
        if not is_plain(x) or x.numel() == 0:
            return super().quantise_rows(x, bits, key)
        check_bits(bits)
        packed = self.empty(len(x), packed_row_bytes(x.shape[1], bits), torch.uint8)
        quantiser.quantise(self._launcher, x, packed, bits, key)
        return packed

    def dequantise_rows(self, packed: Tensor, width: int, bits: int, out: Tensor | None = None) -> Tensor:
        if not (packed.is_contiguous() and is_plain(out)):
            return super().dequantise_rows(packed, width, bits, out)
        check_packed(packed, width, bits)
        if out is None:
            out = self.empty(len(packed), width)
        check_shape(out, (len(packed), width), "the result")
        quantiser.dequantise(self._launcher, packed, out, bits)
        return out


class _TritonNeighbours(TorchNeighbours):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def attend(self, neighbours: Neighbours, attention: Attention, tilted: bool) -> Softmax:
        if _is_too_wide(attention):
            return super().attend(neighbours, attention, tilted)
        return softmax.attend(self._launcher, neighbours, attention, tilted)

    def gradients(
        self, neighbours: Neighbours, attention: Attention, gradient: Tensor, statistics: Tensor, *, by_source: bool
    ) -> tuple[Tensor, Tensor]:
        if _is_too_wide(attention):
            return super().gradients(neighbours, attention, gradient, statistics, by_source=by_source)
        return softmax.gradients(self._launcher, neighbours, attention, gradient, statistics, by_source=by_source)

    def maximum(self, neighbours: Neighbours, x: Tensor) -> Tensor:
        return maxima.maximum(self._launcher, neighbours, x)

    def sum_ties(self, neighbours: Neighbours, own: Tensor, other: Tensor, terms: Tensor | None) -> Tensor:
        return maxima.sum_ties(self._launcher, neighbours, own, other, terms)


def _is_too_wide(attention: Attention) -> bool:
    return attention.values.shape[1] > attention.score.heads * _WIDEST_HEAD
