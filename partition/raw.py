"""A graph as a reader hands it over: vertices numbered in the natural order, and nothing yet merged or fitted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dgcn.partition.entries import Entries
from dgcn.partition.ids import VertexIds
from dgcn.partition.label_bits import LabelBits
from dgcn.partition.progress import Progress
from dgcn.partition.request import GraphRequest
from dgcn.partition.source import Task
from dgcn.partition.spill import Workspace
from dgcn.partition.stamps import Stamps

MAX_WIDTH = 1 << 20
"""Of features, and of classes."""

FeatureBlocks = Iterator[tuple[np.ndarray, np.ndarray]]
"""Some vertices and their float32 rows, which the receiver may overwrite; NaN is a missing value."""


HeldOut = dict[str, np.ndarray]
"""Some of the lists in `HELD_OUT`, as the keys of `Entries`."""


@dataclass
class Context:
    """What every step of writing one store shares."""

    request: GraphRequest
    workspace: Workspace
    progress: Progress = field(default_factory=Progress)
    schema: dict[str, Any] | None = None
    """A trained run's, which this graph must follow."""
    stamps: Stamps = field(default_factory=Stamps)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    documents: dict[Path, Any] = field(default_factory=dict)
    """GraphML and node-link files, which are parsed once for their edges and their vertices."""
    used: set[str] = field(default_factory=set)
    """The flags that found something to act on, of those that `idle_flags` watches."""

    glance: bool = False
    """For a dry run: a table ends after its first rows."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        """Unlike a note, it is shown under --quiet too."""
        if text not in self.warnings:
            self.warnings.append(text)


@dataclass(frozen=True)
class Edges:
    name: str
    chunks: Callable[[], Iterator[Entries]]
    count: int
    """May be an estimate."""
    weighted: bool = False
    meaning: Literal["list", "matrix", "pyg", "stored"] = "list"
    """Decides the direction, and what a repeated edge weighs, where no flag does."""
    one_way: bool = True
    """An edge may be listed in one direction only."""
    counted: bool = False
    """The weights say how often an unweighted edge was repeated."""


@dataclass(frozen=True)
class Features:
    name: str
    width: int
    blocks: Callable[[], FeatureBlocks]
    """Yields every vertex once, in any order."""
    columns: list[str] | None = None
    """A name for each of the `width` values."""
    encoding: dict[str, Any] | None = None
    """How a table's cells became numbers."""
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The transforms that `blocks` has applied."""
    random_seed: int | None = None
    random_by_id: bool = False
    """Otherwise random features follow the vertex's row, as in format 1."""


UnfittedFeatures = Callable[[np.ndarray], Features]
"""Features whose width depends on the mask of training vertices."""


@dataclass(frozen=True)
class Labels:
    name: str
    values: np.ndarray | LabelBits
    """Numbers, [vertices] or [vertices, targets], with NaN where missing."""
    names: list[str] | None = None
    """The classes that a vector of values indexes, or the columns of a matrix."""
    task: Task | None = None
    """What the format says that they are."""
    listed: bool = False
    """The columns are the labels that some vertex lists, so any other label is 0."""


@dataclass(frozen=True)
class RawGraph:
    ids: VertexIds
    edges: Edges
    features: Features | UnfittedFeatures | None = None
    labels: Labels | None = None
    splits: np.ndarray | None = None
    """uint8 [vertices, splits]."""
    normalize: bool = False
    """The dataset is customarily row-normalised."""
    earlier: dict[str, Any] | None = None
    """The schema of the store that this was read from."""
    settled: dict[str, Any] | None = None
    """That store's `settled_flags`."""
    held_out: HeldOut | None = None
    """For links, unless they are to be drawn."""
    titles: Sequence[str] | None = None
    """The names of the columns that the sources and the targets came from."""
