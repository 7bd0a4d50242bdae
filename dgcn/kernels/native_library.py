"""Loads the compiled library, and holds one kernel's share of it: an instruction set and a pool of buffers."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dgcn.errors import DgcnError, UsageError

INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "portable vectors"}
"""From fastest to slowest, with their names for people."""

_INTERFACE_VERSION = 1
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
)
_POOLED_TYPES = {torch.float32: "<f4", torch.uint8: "|u1"}
_LEAST_POOLED_BYTES = 1 << 17
"""Smaller blocks come from malloc's own heap, which is mapped already."""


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


class Context:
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
        return torch.from_numpy(np.asarray(_Lease(self, size, (rows, width), _POOLED_TYPES[dtype])))

    @property
    def held_bytes(self) -> int:
        """The size of the pool, in use or idle."""
        return self.library.dgcn_held_bytes(self.handle)


class _Lease:
    """A buffer of the pool, which goes back when the last tensor on it dies."""

    def __init__(self, context: Context, size: int, shape: tuple[int, int], element: str) -> None:
        self._context = context
        self._address = context.library.dgcn_take(context.handle, size)
        if not self._address:
            raise MemoryError(f"no memory is left for a {shape[0]}×{shape[1]} matrix")
        self.__array_interface__ = {"version": 3, "data": (self._address, False), "shape": shape, "typestr": element}

    def __del__(self) -> None:
        # The cycle collector may have finalised the context first, and the pool with it.
        if self._context.handle:
            self._context.library.dgcn_give(self._context.handle, self._address)
