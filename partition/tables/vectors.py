"""Spark ML's vectors, which are records of `type`, `size`, `indices` and `values`, as plain lists."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError
from dgcn.partition.entries import offsets_of
from dgcn.partition.raw import MAX_WIDTH

_SPARSE = 0


def is_vectors(values: pa.Array) -> bool:
    return pa.types.is_struct(values.type) and {"type", "values"} <= {field.name for field in values.type}


def dense_lists(vectors: pa.Array, name: object) -> pa.Array:
    fields = dict(zip((field.name for field in vectors.type), vectors.flatten(), strict=True))
    values = fields["values"].cast(pa.large_list(pa.float64()))
    sparse = pc.equal(fields["type"], _SPARSE).fill_null(False).to_numpy(zero_copy_only=False)
    if not sparse.any():
        return values
    counts = _lengths(values)
    try:
        sizes = np.where(sparse, fields["size"].cast(pa.int64()).fill_null(-1).to_numpy(), counts)
        indices = fields["indices"].cast(pa.large_list(pa.int64())).filter(pa.array(sparse))
        listed, limits = indices.flatten().to_numpy(), np.repeat(sizes[sparse], counts[sparse])
        sound = np.array_equal(_lengths(indices), counts[sparse]) and np.all((listed >= 0) & (listed < limits))
    except (KeyError, pa.ArrowException):
        sound = False
    if not sound or sizes.min() < 0 or sizes.max() > MAX_WIDTH:
        raise DataError(f"{name} has a sparse vector whose size, indices and values disagree, or exceed {MAX_WIDTH:,}")
    offsets = offsets_of(sizes)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    places[np.repeat(sparse, counts)] = listed
    dense = np.zeros(offsets[-1])
    dense[np.repeat(offsets[:-1], counts) + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=values.is_null())


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
