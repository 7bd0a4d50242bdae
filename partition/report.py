"""What a store holds, and how a grid divides it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dgcn._util.outputs import writing
from dgcn._util.units import readable_bytes
from dgcn.layout import GridShape
from dgcn.partition.labels import ROLE_NAMES
from dgcn.partition.progress import Progress
from dgcn.partition.source import HELD_OUT
from dgcn.partition.spill import row_spans, spans
from dgcn.partition.store import Store
from dgcn.partition.writer import PICTURE

_CHUNK = 1 << 20
_MOST_PRINTED = 16
_PICTURE_CELLS = 256

Forecast = tuple[GridShape, str, list[str]]
"""The grid to report on, the reason for it, and the lines of a prediction for it."""


def describe_store(store: Store) -> Iterator[tuple[str, str]]:
    facts = store.facts
    weights = {"none": "", "given": ", weighted", "counts": ", weighted by their repeats"}[facts.weights]
    yield "store", f"{store.path} ({readable_bytes(sum(f.stat().st_size for f in store.path.glob('*.npy')))})"
    yield "vertices", f"{facts.num_vertices:,} in the {store.order} order, with {facts.num_features:,} features"
    yield "edges", f"{facts.num_edges:,} entries, {'symmetric' if facts.symmetric else 'directed'}{weights}"
    if facts.task == "link":
        yield "held out", ", ".join(f"{store.count_pairs(name):,} {name.replace('_', ' ')}" for name in HELD_OUT)
    elif facts.task == "unlabelled":
        yield "labels", "none; training needs --labels, --label-column, --random-labels or --task link"
    else:
        counts = np.zeros(4, np.int64)
        for start, stop in spans(
            facts.num_vertices, max(1, _CHUNK // facts.num_classes) if facts.task != "multiclass" else _CHUNK
        ):
            counts += np.bincount(store.read_vertices(start, stop).splits[:, 0], minlength=4)
        kind = {"multiclass": "classes", "multilabel": "labels, several per vertex", "regression": "regression targets"}
        yield "labels", f"{facts.num_classes:,} {kind[facts.task]}"
        sizes = ", ".join(f"{counts[role]:,} {name}" for role, name in ROLE_NAMES.items())
        yield "splits", sizes + (f" in the first of {facts.num_splits}" if facts.num_splits > 1 else "")
    for note in store.notes:
        yield "note", note


def count_blocks(store: Store, shape: GridShape, progress: Progress | None = None) -> np.ndarray:
    """The entries that each rank of the grid stores, as [rows, columns]."""
    ranks = np.repeat(np.arange(shape.size, dtype=np.int32), np.diff(store.slice_bounds(shape.size)))
    return _count(store, ranks // shape.columns, ranks % shape.columns, (shape.rows, shape.columns), progress)


def imbalance(blocks: np.ndarray) -> float:
    """By how much the largest exceeds the mean, as a share of the mean."""
    return float(blocks.max() / blocks.mean() - 1) if blocks.any() else 0.0


def _count(
    store: Store, row_groups: np.ndarray, column_groups: np.ndarray, shape: tuple[int, int], progress: Progress | None
) -> np.ndarray:
    counts = np.zeros(shape[0] * shape[1], np.int64)
    with (progress or Progress()).bar("counting entries", store.facts.num_edges, " entries") as advance:
        for start, stop in row_spans(store.read_offsets(0, store.facts.num_vertices), _CHUNK):
            rows = store.read_edges(start, stop)
            cells = np.repeat(row_groups[start:stop] * shape[1], np.diff(rows.offsets)) + column_groups.take(
                rows.columns
            )
            counts += np.bincount(cells, minlength=len(counts))
            advance(len(cells))
    return counts.reshape(shape)


def describe_grid(
    store: Store, forecast: Forecast, picture: Path | None, overwrite: bool, progress: Progress
) -> Iterator[tuple[str, str]]:
    shape, reason, cost = forecast
    blocks, slices = count_blocks(store, shape, progress), np.diff(store.slice_bounds(shape.size))
    yield "grid", f"{shape}: {reason}"
    if max(blocks.shape) <= _MOST_PRINTED:
        width = len(f"{blocks.max():,}")
        for index, row in enumerate(blocks):
            yield "" if index else "entries", "  ".join(f"{count:>{width},}" for count in row)
    else:
        yield "entries", f"{blocks.min():,} to {blocks.max():,} per block"
    yield (
        "imbalance",
        f"the largest block is {imbalance(blocks):.1%} above the mean, and the largest slice {imbalance(slices):.1%}",
    )
    yield from (("" if index else "predicted", line) for index, line in enumerate(cost))
    if picture is not None:
        with writing({picture: PICTURE}, overwrite) as (file,):
            draw_blocks(store, shape, blocks, file, progress)
        yield "picture", str(picture)


def draw_blocks(store: Store, shape: GridShape, blocks: np.ndarray, file: BinaryIO, progress: Progress) -> None:
    """The matrix with each rank's columns side by side, and each rank's share of the entries."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    count, sizes = store.facts.num_vertices, np.diff(store.slice_bounds(shape.size))
    owners = np.repeat(np.arange(shape.size, dtype=np.int32), sizes)
    places = np.argsort(np.argsort(owners % shape.columns, kind="stable"))
    cells = min(count, _PICTURE_CELLS)
    row_cells, column_cells = ((values * cells // count).astype(np.int32) for values in (np.arange(count), places))
    density = _count(store, row_cells, column_cells, (cells, cells), progress)

    figure = Figure(figsize=(11, 5), layout="constrained")
    matrix, shares = figure.subplots(1, 2)
    figure.suptitle(f"{store.facts.num_edges:,} entries in the {store.order} order on a {shape} grid")
    image = matrix.imshow(density, cmap="Blues", vmin=0, extent=(0, count, count, 0), interpolation="nearest")
    figure.colorbar(image, ax=matrix, label="entries per cell", shrink=0.8)
    matrix.set(xlabel="source, by column block", ylabel="destination, by row block")
    by_grid = sizes.reshape(shape.rows, shape.columns)
    matrix.hlines(np.cumsum(by_grid.sum(axis=1))[:-1], 0, count, color="black", linewidth=0.8)
    matrix.vlines(np.cumsum(by_grid.sum(axis=0))[:-1], 0, count, color="black", linewidth=0.8)

    ratios = blocks / max(blocks.mean(), 1e-9)
    reach = max(float(np.abs(ratios - 1).max()), 0.25)
    image = shares.imshow(ratios, cmap="coolwarm", vmin=1 - reach, vmax=1 + reach, aspect="auto")
    figure.colorbar(image, ax=shares, label="entries ÷ mean", shrink=0.8)
    shares.set(xlabel="grid column", ylabel="grid row")
    for axis in (shares.xaxis, shares.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for (row, column), ratio in np.ndenumerate(ratios) if max(blocks.shape) <= 8 else ():
        shares.text(column, row, f"{ratio:.2f}", ha="center", va="center")
    figure.savefig(file, format="png", dpi=110)
