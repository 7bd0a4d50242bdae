"""The optional compiled loops. Every caller has a NumPy path for when they are missing."""

from __future__ import annotations

import ctypes
import functools
import importlib.util

import numpy as np


@functools.cache
def library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("dgcn.partition._native")
    if spec is None or spec.origin is None:
        return None
    pointer, integer, real = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
    try:
        loaded = ctypes.CDLL(spec.origin)
        loaded.dgcn_hash_entries.argtypes = [pointer, pointer, integer, pointer]
        loaded.dgcn_hash_entries.restype = None
        loaded.dgcn_propagate.argtypes = [*[pointer] * 3, integer, integer, *[pointer] * 4, real, real]
        loaded.dgcn_propagate.restype = integer
    except (OSError, AttributeError):
        return None
    return loaded


def address(array: np.ndarray | None, dtype: type) -> int | None:
    if array is None:
        return None
    if array.dtype != dtype or not array.flags.c_contiguous:
        raise TypeError(f"the native code needs a contiguous {np.dtype(dtype)} array, not {array.dtype}")
    return array.ctypes.data
