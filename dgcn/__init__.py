"""Exact full-graph GCN training on a 2D process grid."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dgcn.errors import AssemblyWarning, CommunicationError, DataError, DgcnError, DivergenceError, UsageError

if TYPE_CHECKING:
    from dgcn import nn, reducers
    from dgcn.api import distribute, loss, mean_loss, score, start, wrap
    from dgcn.graph import Graph
    from dgcn.grid import Grid
    from dgcn.nn.convert import convert
    from dgcn.workflow.fitting import fit
    from dgcn.workflow.run import Run, load

__version__ = "0.2.0"

__all__ = [
    "AssemblyWarning",
    "CommunicationError",
    "DataError",
    "DgcnError",
    "DivergenceError",
    "Graph",
    "Grid",
    "Run",
    "UsageError",
    "convert",
    "distribute",
    "fit",
    "load",
    "loss",
    "mean_loss",
    "nn",
    "reducers",
    "score",
    "start",
    "wrap",
]

_HOMES = {
    "Graph": "graph",
    "Grid": "grid",
    "convert": "nn.convert",
    "fit": "workflow.fitting",
    "load": "workflow.run",
    "Run": "workflow.run",
}


def __getattr__(name: str) -> Any:
    """Loads on first use, so that importing the package imports no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("nn", "reducers"):
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
