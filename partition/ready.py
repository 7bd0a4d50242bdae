"""Whether the store that `--graph` names is already what the other flags ask for."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgcn.layout import GridShape
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import MANIFEST, Store, is_store, open_store

_DRAWS = {"random_features", "random_labels", "split_fractions"}


def ready_store(request: GraphRequest, grid: GridShape | None, schema: dict[str, Any] | None = None) -> Store | None:
    """The store that `--graph` names, if the other flags ask for nothing that it lacks."""
    if not request.graph or not request.is_path(request.graph):
        return None
    path = Path(request.graph).expanduser()
    if not is_store(path) and not ((path / MANIFEST).exists() and (path / "offsets.npy").exists()):
        return None
    store = open_store(path)
    settled, cuts = settled_flags(store), store.manifest["cuts"]
    plain = GraphRequest(request.graph, request.root, memory=request.memory, legacy=request.legacy)
    # Asked for again, what was drawn is drawn anew, perhaps with another seed.
    met = {name for name, value in settled.items() if getattr(request, name) == value} - _DRAWS
    if grid and cuts and (len(cuts) - 1) % grid.size:
        met.discard("order")
    if request.legacy:
        met |= {"data_seed", "directed"} if store.facts.symmetric else {"data_seed"}
    asked = replace(request, **{name: getattr(plain, name) for name in met})
    return store if asked == plain and schema in (None, store.schema) else None


def settled_flags(store: Store) -> dict[str, Any]:
    """What the flags that leave a choice to the data came to when this store was written."""
    schema = store.schema
    features = schema["features"]
    steps = {step["name"]: step for step in features["steps"]}
    return {
        "order": store.order,
        "directed": schema["directed"],
        "bipartite": bool(store.facts.num_sources),
        "duplicates": schema["duplicates"] or "merge",
        "normalize_features": "normalize" in steps,
        "standardize": "standardize" in steps,
        "task": store.facts.task,
        "random_features": None if features["random_seed"] is None else features["width"],
        **(store.manifest.get("drawn") or _drawn_in_format_1(store)),
    }


def _drawn_in_format_1(store: Store) -> dict[str, Any]:
    """Only its notes tell, and they do not give the fractions."""
    notes = "\n".join(store.notes)
    draw = re.search(r"^drew (?:stratified )?splits with seed (\d+): ", notes, re.MULTILINE)
    return {
        "data_seed": int(draw[1]) if draw else store.schema["features"]["random_seed"] or 0,
        "random_labels": store.facts.num_classes if "the labels are random (" in notes else None,
        "split_fractions": draw and "unknown",
    }
