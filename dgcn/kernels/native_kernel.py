"""The CPU kernel in C++ (kernels/)."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from dgcn._util.choices import packed_row_bytes
from dgcn.kernels import native_library as requests
from dgcn.kernels.attention import EdgeMask
from dgcn.kernels.base import (
    NO_EPILOGUE,
    NO_SCALES,
    Block,
    Epilogue,
    NeighbourKernel,
    Norm,
    Product,
    Scales,
    check_product,
    check_shape,
    check_weight,
)
from dgcn.kernels.native_library import NativeContext, Operands, activations, address, is_plain, matrix
from dgcn.kernels.native_neighbours import NativeNeighbours
from dgcn.kernels.noise import mix_key
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_quantiser import check_bits, check_packed

_CACHED_FLOATS = 1 << 20
_SIZES_BYTES = 24
"""The rows, columns and entries before a saved layout."""


class NativeKernel(TorchKernel):
    """Works on float32 and bfloat16 rows. Dense work on any other type or layout goes to the torch twin."""

    def __init__(self, library: ctypes.CDLL, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or requests.supported_instruction_sets(library)[0]
        self.context = NativeContext(library, instruction_set)
        self._library, self._run = library, self.context.run
        threads = "OpenMP" if library.dgcn_uses_openmp() else "plain threads"
        super().__init__(
            torch.device("cpu"), "native", f"native ({requests.INSTRUCTION_SETS[instruction_set]}, {threads})"
        )

    @cached_property
    def on_neighbours(self) -> NeighbourKernel:
        return NativeNeighbours(self.context)

    def prepare(self, block: Block, row_keys: Tensor | None = None, column_keys: Tensor | None = None) -> Product:
        if _is_small(block):
            return self.wrap(block)
        return LayoutProduct(self.context, block, row_keys, column_keys)

    def wrap(self, block: Block, *, ordered: bool = True) -> Product:
        return BlockProduct(self.context, block)

    def select(self, block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
        if rows is None and column_map is None:
            return Block(block.offsets, block.columns, block.values, num_columns)
        operands = Operands()
        count = block.num_rows if rows is None else len(rows)
        offsets = _vector(count + 1, torch.int64)
        fields = (
            *operands.block(block),
            operands.vector(rows, torch.int64, count, "the rows"),
            count,
            operands.vector(column_map, torch.int32, block.num_columns, "the column map"),
            num_columns,
            address(offsets),
        )
        entries = self._chosen(self._library.dgcn_select, partial(requests.SELECT.pack, *fields), block, offsets)
        return Block(offsets, *entries, num_columns)

    def thin(self, block: Block, mask: EdgeMask) -> Block:
        operands, offsets = Operands(), _vector(block.num_rows + 1, torch.int64)
        fields = *operands.block(block), *operands.mask(mask, block), address(offsets)
        entries = self._chosen(self._library.dgcn_thin, partial(requests.THIN.pack, *fields), block, offsets)
        return Block(offsets, *entries, block.num_columns)

    def _chosen(
        self, operation: Callable[..., int], request: Callable[[int, int], bytes], block: Block, offsets: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The columns and values of some of a block's entries. The first run counts them, and the second copies."""
        self._run(operation, request(0, 0))
        columns, values = _entries_like(block, int(offsets[-1]))
        if len(columns):
            self._run(operation, request(address(columns), address(values)))
        return columns, values

    def transpose(self, block: Block) -> Block:
        operands = Operands()
        fields = operands.block(block)
        arrays = _vector(block.num_columns + 1, torch.int64), *_entries_like(block, block.num_entries)
        self._run(self._library.dgcn_transpose, requests.TRANSPOSE.pack(*fields, *map(address, arrays)))
        return Block(*arrays, block.num_rows)

    def used_columns(self, block: Block, rows: Tensor | None) -> Tensor:
        operands = Operands()
        count = block.num_rows if rows is None else len(rows)
        fields = *operands.block(block), operands.vector(rows, torch.int64, count, "the rows"), count
        used = _vector(block.num_columns, torch.bool)
        self._run(self._library.dgcn_used_columns, requests.USED_COLUMNS.pack(*fields, address(used)))
        return used

    def sample(self, block: Block, left: Tensor, right: Tensor) -> Tensor:
        operands, width, products = Operands(), left.shape[1], self.empty(block.num_entries, 1).view(-1)
        request = requests.SAMPLE.pack(
            *operands.block(block),
            *operands.matrix(left, (block.num_rows, width), "the rows' vectors"),
            *operands.matrix(right, (block.num_columns, width), "the columns' vectors"),
            address(products),
        )
        self._run(self._library.dgcn_sample, request)
        return products

    def contains(self, block: Block, sought: Block) -> Tensor:
        check_shape(sought.offsets, block.offsets.shape, "the offsets of the entries sought")
        operands, found = Operands(), _vector(sought.num_entries, torch.bool)
        fields = *operands.block(block), *operands.block(sought)
        self._run(self._library.dgcn_contains, requests.CONTAINS.pack(*fields, address(found)))
        return found

    def keep_best(self, best: Tensor, scores: Tensor, ids: Tensor, known: Block, first_column: int) -> None:
        if not (best.dtype is torch.int64 and best.is_contiguous() and len(best) == known.num_rows):
            return super().keep_best(best, scores, ids, known, first_column)
        operands = Operands()
        request = requests.KEEP_BEST.pack(
            *matrix(best),
            *operands.matrix(scores, (len(best), len(ids)), "the scores"),
            operands.vector(ids, torch.int64, len(ids), "the candidates"),
            *operands.block(known),
            first_column,
        )
        self._run(self._library.dgcn_keep_best, request)

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.context.empty(rows, width, dtype)

    def take_rows(self, x: Tensor, index: Tensor | None, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        if not is_plain(x, out):
            return super().take_rows(x, index, scale, out)
        shape = (x if index is None else index).shape[0], x.shape[1]
        if out is None:
            out = self.empty(*shape, x.dtype)
        check_shape(out, shape, "the rows taken")
        operands = Operands()
        fields = _row_choice(operands, index, shape[0], scale, x.shape[0])
        self._run(self._library.dgcn_take_rows, requests.MOVE_ROWS.pack(*activations(x), *activations(out), *fields))
        return out

    def add_rows(self, out: Tensor, index: Tensor | None, rows: Tensor, scale: Tensor | None) -> None:
        if not is_plain(out, rows):
            return super().add_rows(out, index, rows, scale)
        check_shape(rows, ((out if index is None else index).shape[0], out.shape[1]), "the rows to add")
        operands = Operands()
        fields = _row_choice(operands, index, rows.shape[0], scale, out.shape[0])
        self._run(self._library.dgcn_add_rows, requests.MOVE_ROWS.pack(*activations(rows), *activations(out), *fields))

    def linear(self, x: Tensor, weight: Tensor, epilogue: Epilogue = NO_EPILOGUE, out: Tensor | None = None) -> Tensor:
        if not (is_plain(x, out) and weight.dtype is torch.float32 and weight.is_cpu):
            return super().linear(x, weight, epilogue, out)
        check_weight(weight, x)
        shape = x.shape[0], weight.shape[0]
        operands, out = Operands(), self.empty(*shape, x.dtype) if out is None else out
        check_shape(out, shape, "the result")
        request = requests.LINEAR.pack(*activations(x), *activations(out), address(weight), *weight.stride())
        self._run(self._library.dgcn_linear, request + operands.epilogue(epilogue, shape))
        return out

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        if not is_plain(gradient, x):
            return super().weight_gradient(gradient, x)
        return self._gradients(gradient, x, None)

    def linear_gradients(self, gradient: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        if not is_plain(gradient, x):
            return super().linear_gradients(gradient, x)
        sums = _vector(gradient.shape[1], torch.float32)
        return self._gradients(gradient, x, sums), sums

    def _gradients(self, gradient: Tensor, x: Tensor, sums: Tensor | None) -> Tensor:
        check_shape(gradient, (x.shape[0], gradient.shape[1]), "the gradient")
        # Not from the pool: this becomes a parameter's gradient, which users may resize or share.
        weight = x.new_empty(gradient.shape[1], x.shape[1], dtype=torch.float32)
        request = requests.GRADIENTS.pack(*activations(gradient), *activations(x), address(weight), address(sums))
        self._run(self._library.dgcn_gradients, request)
        return weight

    def column_sum(self, x: Tensor) -> Tensor:
        if not is_plain(x):
            return super().column_sum(x)
        sums = _vector(x.shape[1], torch.float32)
        self._run(self._library.dgcn_column_sum, requests.COLUMN_SUM.pack(*activations(x), address(sums)))
        return sums

    def cross_entropy(self, logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if not is_plain(logits) or logits.numel() == 0:
            return super().cross_entropy(logits, labels, scale)
        operands, loss = Operands(), logits.new_empty((), dtype=torch.float32)
        gradient = self.empty(len(logits), logits.shape[1], logits.dtype)
        targets = operands.vector(labels, torch.int64, logits.shape[0], "the labels")
        request = requests.CROSS_ENTROPY.pack(
            *activations(logits), *activations(gradient), targets, scale, address(loss)
        )
        self._run(self._library.dgcn_cross_entropy, request)
        return loss, gradient

    def activate(self, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        if not is_plain(x, out):
            return super().activate(x, out, epilogue)
        operands, shape = Operands(), (x.shape[0], x.shape[1])
        check_shape(out, shape, "the result")
        request = requests.ACTIVATE.pack(*activations(x), *activations(out))
        self._run(self._library.dgcn_activate, request + operands.epilogue(epilogue, shape))

    def column_moments(self, x: Tensor) -> Tensor:
        if not is_plain(x):
            return super().column_moments(x)
        sums = x.new_empty(2, x.shape[1], dtype=torch.float64)
        self._run(self._library.dgcn_column_moments, requests.COLUMN_SUM.pack(*activations(x), address(sums)))
        return sums

    def normalise(self, x: Tensor, norm: Norm, activation: Epilogue) -> Tensor:
        if not is_plain(x):
            return super().normalise(x, norm, activation)
        operands, shape = Operands(), (x.shape[0], x.shape[1])
        out = self.empty(*shape, x.dtype)
        request = requests.NORMALISE.pack(*activations(x), *activations(out), *operands.norm(norm, shape[1]))
        self._run(self._library.dgcn_normalise, request + operands.epilogue(activation, shape))
        return out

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
        if not is_plain(x, out):
            return super().norm_gradients(gradient, x, norm, activation, out, means, addend)
        operands, shape, sums = Operands(), (x.shape[0], x.shape[1]), x.new_empty(2, x.shape[1], dtype=torch.float32)
        request = requests.NORM_GRADIENTS.pack(
            *operands.activations(gradient, shape, "the gradient"),
            *activations(x),
            *operands.activations(out, shape, "the result"),
            *operands.norm(norm, shape[1]),
            operands.pair(means, shape[1], "the mean gradients"),
            address(sums),
        )
        epilogues = (operands.epilogue(epilogue, shape) for epilogue in (activation, Epilogue(addend=addend)))
        self._run(self._library.dgcn_norm_gradients, request + b"".join(epilogues))
        return sums

    def quantise_rows(self, x: Tensor, bits: int, key: Tensor) -> Tensor:
        if not is_plain(x):
            return super().quantise_rows(x, bits, key)
        check_bits(bits)
        x = x if x.dtype is torch.float32 else self.take_rows(x, None, None, self.empty(len(x), x.shape[1]))
        packed = self.empty(x.shape[0], packed_row_bytes(x.shape[1], bits), torch.uint8)
        request = requests.QUANTISE.pack(*matrix(x), *matrix(packed), bits, mix_key(int(key)))
        self._run(self._library.dgcn_quantise, request)
        return packed

    def dequantise_rows(self, packed: Tensor, width: int, bits: int, out: Tensor | None = None) -> Tensor:
        if not (packed.is_cpu and packed.is_contiguous()) or not (
            out is None or (is_plain(out) and out.dtype is torch.float32)
        ):
            return super().dequantise_rows(packed, width, bits, out)
        check_packed(packed, width, bits)
        if out is None:
            out = self.empty(packed.shape[0], width)
        check_shape(out, (packed.shape[0], width), "the result")
        self._run(self._library.dgcn_dequantise, requests.QUANTISE.pack(*matrix(out), *matrix(packed), bits, 0))
        return out


def _is_small(block: Block) -> bool:
    """Whether packing the operand would cost more than the cache misses that it saves."""
    most_entries = 1 << 19 if block.num_entries < 24 * block.num_columns else 1 << 17
    return block.num_entries <= most_entries and block.num_columns <= 1 << 15


class _NativeProduct(ABC):
    def __init__(self, context: NativeContext, rows: int, columns: int, entries: int) -> None:
        self._context, self._shape, self.num_entries = context, (rows, columns), entries

    @abstractmethod
    def _run(self, operands: bytes, width: int) -> None: ...

    def multiply(
        self, x: Tensor, out: Tensor, scales: Scales = NO_SCALES, epilogue: Epilogue = NO_EPILOGUE, add: bool = False
    ) -> None:
        check_product(self._shape, x, out)
        (rows, columns), operands, width = self._shape, Operands(), x.shape[1]
        x, total = operands.plain(x), operands.plain(out)
        before = after = operands.vector(scales.right, torch.float32, columns, "the right scale")
        if scales.left is not scales.right or rows != columns:
            after = operands.vector(scales.left, torch.float32, rows, "the left scale")
        factors = operands.vector(scales.diagonal, torch.float32, rows, "the diagonal")
        own = operands.vector(scales.diagonal_rows, torch.int64, rows, "the diagonal's rows")
        request = requests.MULTIPLY.pack(*activations(x), *activations(total), before, after, add, factors, own)
        self._run(request + operands.epilogue(epilogue, (rows, width)), width)
        if total is not out:
            out.detach().copy_(total)


class LayoutProduct(_NativeProduct):
    """Owns a copy of the block in the layout of kernels/layout.h."""

    def __init__(
        self, context: NativeContext, block: Block, row_keys: Tensor | None, column_keys: Tensor | None
    ) -> None:
        self._layout = ctypes.c_void_p()
        super().__init__(context, block.num_rows, block.num_columns, block.num_entries)
        operands = Operands()
        request = requests.PREPARE.pack(
            *operands.block(block),
            operands.vector(row_keys, torch.int32, block.num_rows, "the row keys"),
            operands.vector(column_keys, torch.int32, block.num_columns, "the column keys"),
            ctypes.addressof(self._layout),
        )
        context.run(context.library.dgcn_prepare, request)

    @classmethod
    def from_bytes(cls, context: NativeContext, content: Tensor) -> LayoutProduct:
        """From what `to_bytes` gave in this very build. The indices in it are trusted."""
        product, octets = cls.__new__(cls), content.view(-1)
        product._layout = ctypes.c_void_p()
        _NativeProduct.__init__(product, context, *octets[:_SIZES_BYTES].view(torch.int64).tolist())
        product._copy(context.library.dgcn_load_layout, octets[_SIZES_BYTES:])
        return product

    @property
    def num_bytes(self) -> int:
        return _SIZES_BYTES + self._copy(self._context.library.dgcn_save_layout, None)

    def to_bytes(self) -> Tensor:
        octets = self._context.empty(1, self.num_bytes, torch.uint8).view(-1)
        octets[:_SIZES_BYTES].view(torch.int64).copy_(torch.tensor([*self._shape, self.num_entries], device="cpu"))
        self._copy(self._context.library.dgcn_save_layout, octets[_SIZES_BYTES:])
        return octets

    def _copy(self, operation: Callable[..., int], octets: Tensor | None) -> int:
        size = ctypes.c_int64(0 if octets is None else len(octets))
        places = ctypes.addressof(self._layout), address(octets), ctypes.addressof(size)
        self._context.run(operation, requests.LAYOUT_BYTES.pack(*places))
        return size.value

    def __del__(self) -> None:
        self._context.library.dgcn_free_layout(self._layout)

    def _run(self, operands: bytes, width: int) -> None:
        self._context.run(self._context.library.dgcn_multiply, requests.LAYOUT.pack(self._layout.value) + operands)


class BlockProduct(_NativeProduct):
    """Reads the block where it lies, unless one product is wide and dense enough to repay a layout."""

    def __init__(self, context: NativeContext, block: Block) -> None:
        super().__init__(context, block.num_rows, block.num_columns, block.num_entries)
        self._block, self._copies = block, Operands()
        self._is_dense = not _is_small(block) and block.num_entries > 64 * max(self._shape)
        self._head = requests.BLOCK.pack(*self._copies.block(block))

    def _run(self, operands: bytes, width: int) -> None:
        if width > 64 and self._is_dense and self._shape[1] * width > _CACHED_FLOATS:
            LayoutProduct(self._context, self._block, None, None)._run(operands, width)
        else:
            self._context.run(self._context.library.dgcn_multiply_block, self._head + operands)


def _vector(length: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(length, dtype=dtype, device="cpu")


def _entries_like(block: Block, count: int) -> tuple[Tensor, Tensor | None]:
    return _vector(count, torch.int32), None if block.values is None else _vector(count, torch.float32)


def _row_choice(
    operands: Operands, index: Tensor | None, chosen: int, scale: Tensor | None, rows: int
) -> tuple[int, int]:
    return (
        operands.vector(index, torch.int64, chosen, "the index"),
        operands.vector(scale, torch.float32, rows, "the scale"),
    )
