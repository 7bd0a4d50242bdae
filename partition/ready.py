"""Whether the store that `--graph` names is already what the other flags ask for."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from dgcn.partition.request import GraphRequest
from dgcn.partition.store import MANIFEST, Store, is_store, open_store
from dgcn.shape import GridShape


def ready_store(request: GraphRequest, grid: GridShape | None, schema: dict[str, Any] | None = None) -> Store | None:
    """The store that `--graph` names, if the other flags ask for nothing that it lacks."""
    if not request.graph or not request.is_path(request.graph):
        return None
    path = Path(request.graph).expanduser()
    if not is_store(path) and not ((path / MANIFEST).exists() and (path / "offsets.npy").exists()):
        return None
    store = open_store(path)
    steps, cuts = {step["name"] for step in store.schema["features"]["steps"]}, store.manifest["cuts"]
    already = {
        "order": request.order == store.order and not (grid and cuts and (len(cuts) - 1) % grid.size),
        "normalize_features": request.normalize_features == ("normalize" in steps),
        "standardize": "standardize" in steps,
        "directed": request.directed == (not store.facts.symmetric) or store.facts.symmetric,
        "task": request.task == store.facts.task,
    }
    plain = GraphRequest(request.graph, request.root, memory=request.memory, data_seed=request.data_seed)
    asked = replace(request, **{name: getattr(plain, name) for name, met in already.items() if met})
    return store if asked == plain and schema in (None, store.schema) else None
