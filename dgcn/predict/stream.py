"""The ranks' rows travel to rank 0 in pieces of a bounded size, in the graph's original order."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dgcn.comm import Communicator
from dgcn.comm.transfer import gather_bytes

PIECE_BYTES = 8 << 20
_BYTES_PER_ID = 64


@dataclass(frozen=True)
class Rows:
    """Some vertices: their ids, and arrays with a row for each. `arrays["origins"]` is their original position."""

    ids: pa.Array
    arrays: dict[str, np.ndarray]
    sources: pa.Array | None = None
    """If the rows are edges into those vertices, the ids at their other ends. They do not travel."""

    def take(self, chosen: np.ndarray) -> Rows:
        return Rows(self.ids.take(chosen), {name: array[chosen] for name, array in self.arrays.items()})


def pieces(world: Communicator, own: Rows, total: int, width: int) -> Iterator[Rows | None]:
    """Collective: consecutive vertices on rank 0, and None elsewhere. A row becomes about `width` numbers."""
    order = np.argsort(own.arrays["origins"])
    step = max(1, PIECE_BYTES // (_BYTES_PER_ID + 4 * width))
    cuts = np.searchsorted(own.arrays["origins"][order], range(0, total + step, step))
    for start, stop in itertools.pairwise(cuts):
        parts = gather_bytes(world, _pack(own.take(order[start:stop])))
        yield _merge([_unpack(part, own) for part in parts]) if parts else None


def all_ids(world: Communicator, ids: pa.Array, origins: np.ndarray, total: int) -> pa.Array:
    """Collective: from each rank's own, those of all vertices in the original order. Only rank 0 gets any."""
    named = [rows.ids for rows in pieces(world, Rows(ids, {"origins": origins}), total, 0) if rows]
    return pa.concat_arrays([ids[:0], *named])


def _pack(rows: Rows) -> bytes:
    packed = io.BytesIO()
    for array in rows.arrays.values():
        np.save(packed, array, allow_pickle=False)
    packed.write(pa.record_batch([rows.ids], ["id"]).serialize())
    return packed.getvalue()


def _unpack(content: bytes, like: Rows) -> Rows:
    packed = io.BytesIO(content)
    arrays = {name: np.load(packed, allow_pickle=False) for name in like.arrays}
    return Rows(pa.ipc.read_record_batch(packed.read(), pa.schema([("id", like.ids.type)]))["id"], arrays)


def _merge(parts: list[Rows]) -> Rows:
    arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays}
    return Rows(pa.concat_arrays([part.ids for part in parts]), arrays).take(np.argsort(arrays["origins"]))
