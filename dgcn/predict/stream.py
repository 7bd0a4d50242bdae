"""The ranks' rows travel to the ranks that write them, in pieces of a bounded size, in the graph's original order."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dgcn.comm import Communicator, exchange_bytes, gather_json
from dgcn.partition.orders import even_bounds

PIECE_BYTES = 4 << 20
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


Stream = tuple[int, Iterator[Rows]]
"""The number of rows on all ranks, and this rank's pieces."""


@dataclass(frozen=True)
class Delivery:
    """Each of the first `writers` ranks takes one range of the original order. Collective."""

    world: Communicator
    num_vertices: int
    writers: int

    def pieces(self, own: Rows, width: int) -> Iterator[Rows]:
        """Consecutive vertices, and none on a rank that does not write. A vertex becomes about `width` numbers."""
        order = np.argsort(own.arrays["origins"])
        origins, bounds = own.arrays["origins"][order], np.array(even_bounds(self.num_vertices, self.writers))
        id_bytes = max(_BYTES_PER_ID, *gather_json(self.world, own.ids.nbytes // max(1, len(own.ids))))
        step = max(1, PIECE_BYTES // (id_bytes + 4 * width))
        for done in range(0, int(np.diff(bounds).max()), step):
            ends = np.minimum(np.add.outer([done, done + step], bounds[:-1]), bounds[1:])
            starts, stops = np.searchsorted(origins, ends)
            parts = [_pack(own.take(order[start:stop])) for start, stop in zip(starts, stops, strict=True)]
            arrived = exchange_bytes(self.world, parts + [b""] * (self.world.size - self.writers))
            yield _merge([own.take(order[:0]), *(_unpack(part, own) for part in arrived if part)])


class Names:
    """Every vertex's id, of which each rank keeps one range of the original order. Collective."""

    def __init__(self, world: Communicator, ids: pa.Array, origins: np.ndarray, num_vertices: int) -> None:
        self._world, self._bounds = world, even_bounds(num_vertices, world.size)
        pieces = Delivery(world, num_vertices, world.size).pieces(Rows(ids, {"origins": origins}), 0)
        self._own = Rows(pa.concat_arrays([rows.ids for rows in pieces]), {})

    def of(self, origins: np.ndarray) -> pa.Array:
        world, start = self._world, self._bounds[self._world.rank]
        distinct, places = np.unique(origins.astype(np.int64), return_inverse=True)
        wanted = np.split(distinct, np.searchsorted(distinct, self._bounds[1:-1]))
        asked = exchange_bytes(world, [part.tobytes() for part in wanted])
        answers = [part and _pack(self._own.take(np.frombuffer(part, np.int64) - start)) for part in asked]
        found = (_unpack(part, self._own).ids for part in exchange_bytes(world, answers) if part)
        return pa.concat_arrays([self._own.ids[:0], *found]).take(places)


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
