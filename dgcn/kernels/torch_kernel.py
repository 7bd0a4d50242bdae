"""Every kernel operation in plain torch, on any device, with no host synchronisation in a training step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from dgcn._util.choices import packed_row_bytes
from dgcn.kernels import blocks, torch_neighbours, torch_norms, torch_pairs, torch_quantiser
from dgcn.kernels.attention import EdgeMask
from dgcn.kernels.base import NO_EPILOGUE, Block, Epilogue, NeighbourKernel, Norm, Product
from dgcn.kernels.torch_epilogue import apply_epilogue, row_chunks
from dgcn.kernels.torch_products import CsrProduct


class TorchKernel:
    def __init__(
        self,
        device: torch.device,
        name: str = "torch",
        description: str | None = None,
        product: Callable[[Block], Product] = CsrProduct,
    ) -> None:
        self.device = device
        self.name = name
        self.description = description or f"{name} on {device.type}"
        self._product = product

    @cached_property
    def on_neighbours(self) -> NeighbourKernel:
        return torch_neighbours.TorchNeighbours()

    def prepare(self, block: Block, row_keys: Tensor | None = None, column_keys: Tensor | None = None) -> Product:
        return self.wrap(block, ordered=False)

    def wrap(self, block: Block, *, ordered: bool = True) -> Product:
        # torch's CSR layout alone requires ascending, distinct columns.
        return self._product(blocks.merge_repeats(block) if self._product is CsrProduct and not ordered else block)

    def select(self, block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
        return blocks.select(block, rows, column_map, num_columns)

    def transpose(self, block: Block) -> Block:
        return blocks.transpose(block)

    def used_columns(self, block: Block, rows: Tensor | None) -> Tensor:
        return blocks.used_columns(block, rows)

    def thin(self, block: Block, mask: EdgeMask) -> Block:
        return torch_neighbours.thin(block, mask)

    @torch.no_grad()
    def sample(self, block: Block, left: Tensor, right: Tensor) -> Tensor:
        return torch_pairs.sample(block, left, right)

    def contains(self, block: Block, sought: Block) -> Tensor:
        return torch_pairs.contains(block, sought)

    def keep_best(self, best: Tensor, scores: Tensor, ids: Tensor, known: Block, first_column: int) -> None:
        torch_pairs.keep_best(best, scores, ids, known, first_column)

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=self.device)

    @torch.no_grad()
    def take_rows(self, x: Tensor, index: Tensor | None, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.empty(len(x if index is None else index), x.shape[1], x.dtype)
        if index is not None:
            x = x.index_select(0, index)
            scale = None if scale is None else scale.index_select(0, index)
        return out.copy_(x) if scale is None else torch.mul(x, scale[:, None], out=out)

    @torch.no_grad()
    def add_rows(self, out: Tensor, index: Tensor | None, rows: Tensor, scale: Tensor | None) -> None:
        if scale is not None:
            rows = rows * (scale if index is None else scale.index_select(0, index))[:, None]
        if index is None:
            out += rows
        else:
            out.index_copy_(0, index, out.index_select(0, index).add_(rows))

    @torch.no_grad()
    def linear(self, x: Tensor, weight: Tensor, epilogue: Epilogue = NO_EPILOGUE, out: Tensor | None = None) -> Tensor:
        weight, bias = weight.to(x.dtype).t(), epilogue.bias if epilogue.relu_mask is None else None
        out = torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias.to(x.dtype), x, weight, out=out)
        return apply_epilogue(out, epilogue if bias is None else replace(epilogue, bias=None))

    @torch.no_grad()
    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        if x.is_cuda and gradient.dtype == x.dtype == torch.bfloat16:
            return torch.mm(gradient.t(), x, out_dtype=torch.float32)
        return torch.mm(gradient.float().t(), x.float())

    def linear_gradients(self, gradient: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.weight_gradient(gradient, x), self.column_sum(gradient)

    @torch.no_grad()
    def column_sum(self, x: Tensor) -> Tensor:
        return x.sum(0, dtype=torch.float32)

    @torch.no_grad()
    def cross_entropy(self, logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if logits.numel() == 0:
            return logits.new_zeros((), dtype=torch.float32), torch.zeros_like(logits)
        ignored, targets = (labels < 0)[:, None], labels.clamp(min=0)[:, None]
        logs = logits.log_softmax(1, dtype=torch.float32)
        losses = logs.gather(1, targets).neg_()
        gradient = logs.exp_().scatter_add_(1, targets, torch.full_like(losses, -1)).mul_(scale)
        return losses.masked_fill_(ignored, 0).sum(), gradient.masked_fill_(ignored, 0).to(logits.dtype)

    @torch.no_grad()
    def activate(self, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        if out.dtype.itemsize < x.dtype.itemsize:  # rounded once, at the end
            out.copy_(apply_epilogue(x.clone(), epilogue))
        else:
            apply_epilogue(out.copy_(x), epilogue)

    @torch.no_grad()
    def column_moments(self, x: Tensor) -> Tensor:
        return torch_norms.column_moments(x)

    @torch.no_grad()
    def normalise(self, x: Tensor, norm: Norm, activation: Epilogue) -> Tensor:
        return torch_norms.normalise(x, norm, activation, self.empty(len(x), x.shape[1], x.dtype))

    @torch.no_grad()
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
        return torch_norms.gradients(gradient, x, norm, activation, out, means, addend)

    @torch.no_grad()
    def quantise_rows(self, x: Tensor, bits: int, key: Tensor) -> Tensor:
        torch_quantiser.check_bits(bits)
        packed = self.empty(len(x), packed_row_bytes(x.shape[1], bits), torch.uint8)
        for rows in row_chunks(x):
            packed[rows] = torch_quantiser.quantise(x[rows], bits, key, rows.start)
        return packed

    @torch.no_grad()
    def dequantise_rows(self, packed: Tensor, width: int, bits: int, out: Tensor | None = None) -> Tensor:
        torch_quantiser.check_packed(packed, width, bits)
        if out is None:
            out = self.empty(len(packed), width)
        for rows in row_chunks(out):
            out[rows] = torch_quantiser.dequantise(packed[rows], width, bits)
        return out
