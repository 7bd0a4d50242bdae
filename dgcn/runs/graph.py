"""The graph that a stored run was trained on, and others that are read as it was."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from dgcn._util.arguments import options_from
from dgcn.comm import Communicator, LocalCommunicator, gather_json, together
from dgcn.config.model import ModelOptions
from dgcn.errors import DataError, DgcnError
from dgcn.partition import ensure_store
from dgcn.partition.hashing import hash_by_vertex
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import Store, open_store
from dgcn.runs.stored import StoredRun

_VERTICES_AT_ONCE = 1 << 18


def is_own(run: StoredRun, store: Store) -> bool:
    return store.facts.fingerprint == run.record.facts["fingerprint"]


def own_request(run: StoredRun) -> GraphRequest:
    """Without the run's vertex order, which may have been cut for one grid."""
    return replace(options_from(GraphRequest, run.flags), order=None)


def own_store(run: StoredRun, request: GraphRequest, show_progress: bool = False) -> Store:
    """The store that training used or, if that has gone, one written again from the files in `request`."""
    with suppress(DataError):
        if is_own(run, store := open_store(run.record.store)):
            return store
    try:
        schema = run.record.schema if run.flags.get("init_from") else None
        store = ensure_store(request, schema=schema, show_progress=show_progress)
    except DgcnError as error:
        raise DataError(f"the graph of {run.path} is no longer where it was ({error})") from None
    if not is_own(run, store):
        raise DataError(f"{request.name} has changed since {run.path} was trained")
    return store


def require_edge_weights(run: StoredRun, store: Store) -> None:
    """A model that has learned with them gives other outputs without them."""
    needed = run.record.facts.get("weights") == "given" and options_from(ModelOptions, run.flags).weighs_edges
    if needed and not store.manifest.get("weights_read", store.facts.weights == "given"):
        raise DataError(
            f"{run.path} was trained on weighted edges, and these were read without weights; in a table, name them "
            "with --weight-column"
        )


def require_same_random_features(run: StoredRun, store: Store) -> None:
    """Format 1 drew them by row, so its weights fit only a graph whose vertices have kept their rows."""
    features = run.record.schema["features"]
    if features["random_seed"] is not None and not features.get("random_by_id") and not is_own(run, store):
        before, now = keys_by_row(own_store(run, own_request(run))), keys_by_row(store)
        _, rows_before, rows_now = np.intersect1d(before, now, assume_unique=True, return_indices=True)
        if moved := np.count_nonzero(rows_before != rows_now):
            raise DataError(
                f"{run.path} drew its random features by row, and {moved:,} of its vertices now have another row; "
                "train a new run, whose features follow the ids"
            )


def require_same_vertices(run: StoredRun, store: Store, world: Communicator | None = None) -> None:
    """An embedding has a row for each vertex of the run's graph, in the order of their ids."""
    if run.record.identity.get("vertices") != vertex_digest(store, world):
        raise DataError(f"{run.path} has learned a vector for each of its own vertices, and {store.path} has others")


def vertex_digest(store: Store, world: Communicator | None = None) -> str:
    """Equal for graphs that have the same ids in the same rows, whatever their edges and order.

    With a `world` it is collective, and each rank reads its slice.
    """
    world, total = world or LocalCommunicator(), 0
    first, last = store.slice_bounds(world.size)[world.rank : world.rank + 2]
    with together(world):
        for start in range(first, last, _VERTICES_AT_ONCE):
            span = start, min(start + _VERTICES_AT_ONCE, last)
            total += hash_by_vertex(store.read_vertices(*span).origins, store.read_keys(*span))
    return f"{sum(gather_json(world, total)) % 2**64:016x}"


def keys_by_row(store: Store) -> np.ndarray:
    count = store.facts.num_vertices
    keys = np.empty(count, np.uint64)
    keys[store.read_vertices(0, count).origins] = store.read_keys(0, count)
    return keys
