"""What the ranks compare to know that each holds a slice of the same graph in the same order."""

from __future__ import annotations

import json
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from dgcn.partition.source import GraphSource
from dgcn.partition.spill import spans
from dgcn.partition.store import Store


def identity_of(source: GraphSource, ranks: int) -> dict[str, Any]:
    """The first key that differs is the one to report. Of a store, nothing is read but the manifest."""
    source = getattr(source, "store", source)  # What is made from a store on the fly is compared by that.
    if isinstance(source, Store):
        digests = source.digests
        contents = {
            "the store's format": source.manifest["format_version"],
            "order": source.order,
            "the checksum of the vertex order": digests.pop("origins"),
            **{f"the checksum of {name}.npy": digest for name, digest in digests.items()},
            "the checksum of the schema": xxh3_128_hexdigest(json.dumps(source.schema, sort_keys=True).encode()),
        }
    else:
        # The fingerprint among the facts covers all but the order.
        order = xxh3_128()
        for span in spans(source.facts.num_vertices, 1 << 16):
            order.update(source.read_vertices(*span).origins.tobytes())
        contents = {"the checksum of the vertex order": order.hexdigest()}
    return {**vars(source.facts), **contents, "slices": source.slice_bounds(ranks)}
