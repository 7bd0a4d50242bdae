"""The interface of kernels/api.h: loading the library, its pool of buffers, and its requests.

The library trusts the sizes in a request, so all are checked here.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from struct import Struct

import numpy as np
import torch
from torch import Tensor

from dgcn.errors import DgcnError, UsageError
from dgcn.kernels.attention import EdgeMask
from dgcn.kernels.base import Block, Epilogue, Neighbours, Norm, check_shape
from dgcn.kernels.noise import dropout_terms, mix_key

INSTRUCTION_SETS = {
    "avx512-bf16": "AVX-512 with BF16",
    "avx512": "AVX-512",
    "avx2": "AVX2",
    "portable": "portable vectors",
}
"""From fastest to slowest, with their names for people."""

_INTERFACE_VERSION = 4
_OUT_OF_MEMORY = 1
_FAULTS = {
    2: "an index lies outside its matrix",
    3: "a sparse block has offsets out of order or a column out of range",
    4: "a label is not below the number of classes",
    5: "the native kernel was built from other sources; reinstall dgcn",
}
_OPERATIONS = (
    *("prepare", "select", "transpose", "used_columns", "multiply", "multiply_block", "linear", "gradients"),
    *("column_sum", "take_rows", "add_rows", "activate", "cross_entropy", "quantise", "dequantise"),
    *("thin", "attend", "maximum", "sum_ties", "sample", "contains", "keep_best"),
    *("column_moments", "normalise", "norm_gradients", "save_layout", "load_layout"),
)
_POOLED_TYPES = {torch.float32: "<f4", torch.bfloat16: "<i2", torch.uint8: "|u1"}
"""As NumPy spells them. It has no bfloat16."""
_LEAST_POOLED_BYTES = 1 << 17
"""Smaller blocks come from malloc's own heap, which is mapped already."""

_MATRIX, _ACTIVATIONS, _BLOCK, _MASK, _NORM = "Q3q", "Q4q", "3Q3q", "QQq", "3Qd"
_NEIGHBOURS = f"{_BLOCK}QQ"
PREPARE = Struct(f"{_BLOCK}3Q")
SELECT = Struct(f"{_BLOCK}QqQq3Q")
TRANSPOSE = Struct(f"{_BLOCK}3Q")
USED_COLUMNS = Struct(f"{_BLOCK}QqQ")
LAYOUT = Struct("Q")
LAYOUT_BYTES = Struct("3Q")
BLOCK = Struct(_BLOCK)
MULTIPLY = Struct(f"{_ACTIVATIONS * 2}QQqQQ")
"""Follows a LAYOUT or a BLOCK. Like LINEAR, ACTIVATE and NORMALISE, it is followed by an epilogue."""
_EPILOGUE = Struct(f"{_ACTIVATIONS}dQ{_ACTIVATIONS}qQQqqd")
THIN = Struct(f"{_BLOCK}{_MASK}3Q")
ATTEND = Struct(f"{_NEIGHBOURS}3qdQ{_MASK}d{_MATRIX * 7}")
MAXIMUM = Struct(_NEIGHBOURS + _MATRIX * 2)
SUM_TIES = Struct(_NEIGHBOURS + _MATRIX * 4)
SAMPLE = Struct(f"{_BLOCK}{_MATRIX * 2}Q")
CONTAINS = Struct(f"{_BLOCK * 2}Q")
KEEP_BEST = Struct(f"{_MATRIX * 2}Q{_BLOCK}q")
LINEAR = Struct(f"{_ACTIVATIONS * 2}Qqq")
GRADIENTS = Struct(f"{_ACTIVATIONS * 2}QQ")
COLUMN_SUM = Struct(f"{_ACTIVATIONS}Q")
MOVE_ROWS = Struct(f"{_ACTIVATIONS * 2}QQ")
ACTIVATE = Struct(_ACTIVATIONS * 2)
NORMALISE = Struct(_ACTIVATIONS * 2 + _NORM)
NORM_GRADIENTS = Struct(f"{_ACTIVATIONS * 3}{_NORM}QQ")
"""Followed by two epilogues."""
CROSS_ENTROPY = Struct(f"{_ACTIVATIONS * 2}QdQ")
QUANTISE = Struct(f"{_MATRIX * 2}qQ")

_NO_DROPOUT = (0, 0, 0, 0, 1.0)
_NO_ACTIVATIONS = (0, 0, 0, 0, 0)
_NO_EPILOGUE = _EPILOGUE.pack(*_NO_ACTIVATIONS, 1.0, 0, *_NO_ACTIVATIONS, False, *_NO_DROPOUT)
_MOST_ROWS = 2**31 - 1


class NativeUnavailableError(DgcnError):
    """The library cannot be used. The message says why."""


@functools.cache
def load_library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("dgcn.kernels._native")
    if spec is None or spec.origin is None:
        raise NativeUnavailableError("it was not built; install a C++17 compiler and reinstall dgcn")
    return open_library(spec.origin)


def open_library(path: str) -> ctypes.CDLL:
    pointer, text, integer, small = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int
    signatures: dict[str, tuple[type | None, list[type] | None]] = {
        "interface_version": (integer, []),
        "uses_openmp": (small, []),
        "supports": (small, [text]),
        "open": (pointer, [text]),
        "close": (None, [pointer]),
        "take": (pointer, [pointer, integer]),
        "give": (None, [pointer, pointer]),
        "held_bytes": (integer, [pointer]),
        "free_layout": (None, [pointer]),
        # These take a c_void_p, bytes and two ints, which ctypes passes fastest when left to its defaults.
        **dict.fromkeys(_OPERATIONS, (small, None)),
    }
    try:
        library = ctypes.CDLL(path)
        for name, (result, arguments) in signatures.items():
            function = getattr(library, f"dgcn_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise NativeUnavailableError(f"it does not load ({error}); reinstall dgcn") from error
    if library.dgcn_interface_version() != _INTERFACE_VERSION:
        raise NativeUnavailableError("it was built from other sources; reinstall dgcn")
    return library


def supported_instruction_sets(library: ctypes.CDLL) -> list[str]:
    return [name for name in INSTRUCTION_SETS if library.dgcn_supports(name.encode())]


class NativeContext:
    """One kernel's share of the library: an instruction set and a pool of buffers."""

    def __init__(self, library: ctypes.CDLL, instruction_set: str) -> None:
        self.library = library
        self.handle: ctypes.c_void_p | None = ctypes.c_void_p(library.dgcn_open(instruction_set.encode()))
        if not self.handle:
            choices = ", ".join(supported_instruction_sets(library))
            raise UsageError(f"this processor has no instruction set {instruction_set!r}; choose one of {choices}")

    def __del__(self) -> None:
        handle, self.handle = self.handle, None
        self.library.dgcn_close(handle)

    def run(self, operation: Callable[..., int], request: bytes) -> None:
        """Runs one of the library's operations on torch's number of threads, without the interpreter's lock."""
        status = operation(self.handle, request, len(request), torch.get_num_threads())
        if status == _OUT_OF_MEMORY:
            raise MemoryError("the native kernel ran out of memory")
        if status:
            raise UsageError(_FAULTS[status])

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        size = rows * width * dtype.itemsize
        if size < _LEAST_POOLED_BYTES or rows < 0 or dtype not in _POOLED_TYPES:
            return torch.empty(rows, width, dtype=dtype, device="cpu")
        leased = torch.from_numpy(np.asarray(_Lease(self, size, (rows, width), _POOLED_TYPES[dtype])))
        return leased if leased.dtype is dtype else leased.view(dtype).detach()

    @property
    def held_bytes(self) -> int:
        """The size of the pool, in use or idle."""
        return self.library.dgcn_held_bytes(self.handle)


class _Lease:
    """A buffer of the pool, which goes back when the last tensor on it dies."""

    def __init__(self, context: NativeContext, size: int, shape: tuple[int, int], element: str) -> None:
        self._context = context
        self._address = context.library.dgcn_take(context.handle, size)
        if not self._address:
            raise MemoryError(f"no memory is left for a {shape[0]}×{shape[1]} matrix")
        self.__array_interface__ = {"version": 3, "data": (self._address, False), "shape": shape, "typestr": element}

    def __del__(self) -> None:
        # The cycle collector may have finalised the context first, and the pool with it.
        if self._context.handle:
            self._context.library.dgcn_give(self._context.handle, self._address)


def is_plain(*matrices: Tensor | None) -> bool:
    """Whether the library can use the matrices where they lie, as activations. None is one that is yet to be made."""
    for x in matrices:
        if x is None:
            continue
        if not (x.dtype is torch.float32 or x.dtype is torch.bfloat16) or not x.is_cpu or x.ndim != 2:
            return False
        if not (x.is_contiguous() or (x.stride(1) == 1 and x.stride(0) >= x.shape[1])):
            return False
    return True


def matrix(x: Tensor) -> tuple[int, int, int, int]:
    rows, width = x.shape
    return x.data_ptr(), rows, width, x.stride(0) if rows > 1 else width


def activations(x: Tensor | None) -> tuple[int, int, int, int, int]:
    return _NO_ACTIVATIONS if x is None else (*matrix(x), x.element_size())


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class Operands(list[Tensor]):
    """Gives the fields for a request's lesser operands, and keeps converted copies alive while it runs."""

    def vector(self, values: Tensor | None, dtype: torch.dtype, length: int, role: str) -> int:
        if values is None:
            return 0
        check_shape(values, (length,), role)
        if values.dtype is not dtype or not values.is_cpu or not values.is_contiguous():
            values = values.detach().to("cpu", dtype).contiguous()
            self.append(values)
        return values.data_ptr()

    def plain(self, x: Tensor, *, narrow: bool = True) -> Tensor:
        """The matrix, or a plain copy of it. Without `narrow` it is float32."""
        if is_plain(x) and (narrow or x.dtype is torch.float32):
            return x
        self.append(x.detach().to("cpu", torch.float32).contiguous())
        return self[-1]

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

    def neighbours(self, neighbours: Neighbours) -> tuple[int, ...]:
        block = neighbours.block
        rows = self.vector(neighbours.rows, torch.int64, block.num_rows, "the order of the rows")
        columns = self.vector(neighbours.columns, torch.int64, block.num_columns, "the order of the columns")
        return *self.block(block), rows, columns

    def mask(self, mask: EdgeMask | None, block: Block) -> tuple[int, int, int]:
        if mask is None:
            return 0, 0, 0
        rows = self.vector(mask.row_words, torch.int32, block.num_rows, "the rows' words")
        return rows, self.vector(mask.column_words, torch.int32, block.num_columns, "the columns' words"), mask.kept

    def matrix(self, x: Tensor | None, shape: tuple[int, int], role: str) -> tuple[int, int, int, int]:
        if x is None:
            return 0, 0, 0, 0
        check_shape(x, shape, role)
        return matrix(self.plain(x, narrow=False))

    def activations(self, x: Tensor | None, shape: tuple[int, ...], role: str) -> tuple[int, ...]:
        if x is None:
            return _NO_ACTIVATIONS
        check_shape(x, shape, role)
        return activations(self.plain(x))

    def pair(self, vectors: Tensor | None, width: int, role: str) -> int:
        """Two vectors in one contiguous matrix."""
        if vectors is None:
            return 0
        check_shape(vectors, (2, width), role)
        self.append(vectors.reshape(-1))
        return self.vector(self[-1], torch.float32, 2 * width, role)

    def norm(self, norm: Norm, width: int) -> tuple[int, int, int, float]:
        weight = self.vector(norm.weight, torch.float32, width, "a norm's weight")
        bias = self.vector(norm.bias, torch.float32, width, "a norm's bias")
        return weight, bias, self.pair(norm.moments, width, "a norm's moments"), norm.eps

    def epilogue(self, epilogue: Epilogue, shape: tuple[int, int]) -> bytes:
        if not epilogue:
            return _NO_EPILOGUE
        dropout = _NO_DROPOUT
        if (mask := epilogue.dropout) is not None:
            threshold, scale = dropout_terms(mask.rate)
            vertices = self.vector(mask.vertices, torch.int64, shape[0], "the dropout mask's vertices")
            dropout = vertices, mix_key(int(mask.key)), threshold, mask.first_feature, scale
        relu_mask = self.activations(epilogue.relu_mask, shape, "the ReLU mask")
        bias = self.vector(epilogue.bias, torch.float32, shape[1], "the bias")
        addend = self.activations(epilogue.addend, shape, "the addend")
        return _EPILOGUE.pack(*relu_mask, epilogue.relu_mask_scale, bias, *addend, epilogue.relu, *dropout)
