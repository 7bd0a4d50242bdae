"""Turn the files that people have into one store that serves every grid."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dgcn.partition.arrays import from_arrays
    from dgcn.partition.cache import ensure_store
    from dgcn.partition.download import fetch
    from dgcn.partition.request import GraphRequest
    from dgcn.partition.store import open_store

__all__ = ["GraphRequest", "ensure_store", "fetch", "from_arrays", "open_store"]

_HOMES = {
    "GraphRequest": "request",
    "ensure_store": "cache",
    "fetch": "download",
    "from_arrays": "arrays",
    "open_store": "store",
}


def __getattr__(name: str) -> Any:
    """Loads on first use, so that `--help` needs no NumPy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
