"""A key for each vertex id, from which splits are drawn and seen vertices are recognised."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dgcn.partition.hashing import mix
from dgcn.partition.spill import spans

if TYPE_CHECKING:
    import pyarrow as pa

_KEYED_AT_ONCE = 1 << 14


def id_keys(ids: np.ndarray | pa.Array) -> np.ndarray:
    """A uint64 for each id, whatever the other ids are. 7 and "7" share one, since one word makes all ids text."""
    if isinstance(ids, np.ndarray) and ids.dtype != object:
        keys = ids.astype(np.int64).view(np.uint64)
        if (long := (ids >= 10**18) | (ids <= -(10**18))).any():  # Text of 19 digits may not fit an int64.
            keys[long] = id_keys(ids[long].astype(str).astype(object))
        return keys
    import pyarrow as pa  # Only for text, since it costs every rank 40 MiB.
    import pyarrow.compute as pc

    ids = pa.array(ids, pa.large_string()) if isinstance(ids, np.ndarray) else ids
    keys = np.empty(len(ids), np.uint64)
    for start, stop in spans(len(ids), _KEYED_AT_ONCE):
        keys[start:stop] = _text_hashes(ids[start:stop])
    numeric = pc.match_substring_regex(ids, r"^(0|-?[1-9][0-9]{0,17})$")
    keys[numeric.to_numpy(zero_copy_only=False)] = ids.filter(numeric).cast(pa.int64()).to_numpy().view(np.uint64)
    return keys


def sided_keys(ids: np.ndarray | pa.Array, origins: np.ndarray, num_sources: int) -> np.ndarray:
    """As `id_keys`, but in a bipartite graph a target does not share its key with the source of the same id."""
    keys = id_keys(ids)
    return np.where(origins >= num_sources, mix(keys), keys) if num_sources else keys


def _text_hashes(text: pa.Array) -> np.ndarray:
    """Sums a hash of each byte with its place in the string."""
    _, offsets, content = text.buffers()
    ends = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    octets, ends = np.frombuffer(content, np.uint8)[ends[0] : ends[-1]], ends - ends[0]
    places = np.arange(len(octets)) - np.repeat(ends[:-1], np.diff(ends))
    sums = np.concatenate([np.zeros(1, np.uint64), mix(places * 256 + octets).cumsum()])
    return mix(np.diff(sums[ends]))
