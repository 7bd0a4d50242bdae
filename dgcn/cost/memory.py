"""Peak resident memory by rank: the larger of what delivering the adjacency takes and what training holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dgcn.cost.links import PairWork
from dgcn.cost.random_graph import RandomGraph
from dgcn.cost.statistics import GraphStatistics, ReachCounts
from dgcn.cost.workload import Operation, products
from dgcn.layout import FEATURE_PANEL_WIDTH, Layout

_RUNTIME_BYTES = 220 << 20
"""Python, torch's CPU build and the transport: about 240 MiB in a fresh process, and 190 in a fork of --nproc."""
_VERTEX_BYTES = 100
"""Labels, masks, ids, degrees and scales."""
_PLAN_VERTEX_BYTES = 40
"""Each plan's own scales and row numbers."""
_PARAMETER_BYTES = 32
"""The weights, their gradients, Adam's moments, and the best and the initial weights."""
_PANEL_COLUMNS = 64
"""Of the operand, which the kernel packs."""


class Memory:
    """`counts` gives those of the statistics for a reach, on the layout's grid."""

    _POOL_SLACK = 1.2
    """The kernel keeps idle buffers mapped."""

    def __init__(self, statistics: GraphStatistics, layout: Layout, counts: Callable[..., ReachCounts]) -> None:
        self._sizes, self._workload, self._trace = statistics.sizes, statistics.workload, statistics.workload.trace
        self._layout, self._pruned, self._counts, self._whole = layout, statistics.pruned, counts, counts(None)
        self._entry_bytes = 8 if statistics.sizes.weighted else 4
        self._has_long_rows = self._sizes.entries >= 64 * self._sizes.vertices
        self._has_neighbours = any(operation.kind == "neighbours" for operation in self._trace.setup + self._trace.step)
        self._block_rows = layout.num_vertices / layout.shape.rows
        self._block_columns = layout.num_vertices / layout.shape.columns
        self._row_parts, self._column_parts = (
            1 + (size > 1) * (layout.panels(size) if statistics.workload.overlap else 1)
            for size in (layout.shape.columns, layout.shape.rows)
        )

    def peak(self) -> np.ndarray:
        return _RUNTIME_BYTES + self._data()

    def _data(self) -> np.ndarray:
        return _VERTEX_BYTES * self._whole.vertices + np.maximum(self._delivery(), self._training())

    def _delivery(self) -> np.ndarray:
        """The slice's rows, their parts, the outgoing message and the block."""
        copies = 4 if self._layout.shape.columns > 1 else 1
        return copies * self._entry_bytes * self._whole.entries + 24 * self._block_rows

    def _training(self) -> np.ndarray:
        return self._constants() + self._plans()[1] + self._POOL_SLACK * self._activations()

    def _constants(self) -> np.ndarray:
        parameters = _PARAMETER_BYTES * self._trace.parameters
        # Beside its entries, a block has an offset for each row and a community for each row and column.
        block = self._entry_bytes * self._whole.entries + 12 * self._block_rows + 4 * self._block_columns
        features = sum(map(self._growth, self._trace.setup))  # with their constant products
        embedding = _PARAMETER_BYTES * self._trace.embedding_width * self._whole.vertices
        return (
            parameters + embedding + block + features + PairWork(self._sizes, self._workload, self._layout.shape).memory
        )

    def _plans(self) -> tuple[np.ndarray, np.ndarray]:
        """Every prepared copy of the block: once made, and with the room to make them one after another."""
        whole = self._whole
        symmetric = self._sizes.symmetric and not (self._has_neighbours and self._layout.shape.size > 1)
        uses = [(self._pruned(product.reach), product.transposed) for product in products(self._trace.step)]
        directions = {reach: 1 for reach, _ in uses}
        directions |= {reach: 2 for reach, transposed in uses if transposed and not (reach is None and symmetric)}
        plans = [(self._counts(reach), count) for reach, count in directions.items()]
        if self._workload.eval_every:
            validation = replace(self._sizes, train_share=self._sizes.validation_share)
            guess = RandomGraph(validation, self._workload)
            reaches = {guess.pruned(operation.reach) for operation in products(self._trace.evaluation)} - {None}
            plans += [(guess.counts(self._layout.shape, reach), 1) for reach in reaches]
        if None not in directions and (self._workload.eval_every or not plans):
            plans.append((whole, 1))

        held = peak = np.zeros(len(whole.entries))
        for plan in plans:
            held = held + self._plan(*plan)
            peak = np.maximum(peak, held + self._making(*plan))
        return held, peak

    def _making(self, rows: ReachCounts, directions: int) -> np.ndarray:
        if self._has_neighbours:  # the block before its loops go in, which is gone when it is transposed
            return (self._entry_bytes * (directions == 1) + 1) * rows.entries
        tiles = self._row_parts * self._column_parts
        copies = (tiles > 1 or rows is not self._whole) + (
            directions > 1 and not (self._sizes.symmetric and tiles == 1)
        )
        return copies * self._entry_bytes * rows.entries / tiles + 16 * self._block_columns

    def _plan(self, rows: ReachCounts, directions: int) -> np.ndarray:
        own = self._whole.vertices
        height, width = own + rows.sums_sent, own + rows.operands_received
        is_plain = self._has_neighbours or self._workload.edge_dropout
        tiles = (self._entry_bytes if is_plain else self._prepared_entry_bytes()) * rows.entries
        tiles += 6 * (height * self._column_parts + width * self._row_parts)
        routes = 8 * (rows.sent + rows.received) + 2 * (self._block_rows + self._block_columns)
        return directions * tiles + routes + _PLAN_VERTEX_BYTES * own

    def _prepared_entry_bytes(self) -> float:
        """A block with long rows is stored mostly with 16-bit indices."""
        return (2.5 if self._has_long_rows else 4.3) + self._entry_bytes - 4

    def _activations(self) -> np.ndarray:
        """The most that is alive at any time: the matrices of a step or an evaluation, and a product's buffers."""
        held = peak = np.zeros(self._layout.shape.size)
        for constant in products(self._trace.setup):
            in_place = not self._trace.keep_features
            width = min(constant.width, FEATURE_PANEL_WIDTH) if in_place else constant.width
            peak = np.maximum(peak, self._buffers(None, width) + in_place * 4.0 * width * self._whole.vertices)
        for operation in self._trace.step + (self._trace.evaluation if self._workload.eval_every else []):
            held = held + self._growth(operation)
            peak = np.maximum(peak, held + self._temporaries(operation))
        return peak

    def _temporaries(self, operation: Operation) -> np.ndarray | float:
        if operation.kind in ("dense", "all-reduce", "matrix", "selection") or operation.width < 0:
            return 0
        reach, dropout = self._pruned(operation.reach), self._workload.edge_dropout
        rows = self._counts(reach)
        if operation.kind in ("sources", "destinations"):
            return 4.0 * max(map(len, self._layout.passes(operation.width))) * sum(rows.moved(operation.kind))
        thinned = self._entry_bytes * (1 - dropout) * rows.entries if dropout else 0
        if operation.kind == "sparse":
            return thinned + self._buffers(reach, operation.width)
        return thinned + self._scratch_row_bytes(operation.width) * (rows.vertices + rows.operands_received)

    def _growth(self, operation: Operation) -> np.ndarray:
        """The bytes that it allocates, or frees. Selecting every row copies nothing."""
        reach = self._pruned(operation.reach)
        if operation.kind in ("sources", "destinations"):  # A block's matrices have other ranks' rows too.
            rows = self._counts(reach)
            return 4.0 * operation.width * (rows.operands_received if operation.kind == "sources" else rows.sums_sent)
        allocates = operation.kind == "matrix" or (operation.kind == "selection" and reach is not None)
        return self._counts(reach).vertices * float(allocates * operation.width * self._workload.value_bytes)

    def _buffers(self, reach: int | None, width: int) -> np.ndarray:
        """Rows on their way out and in during one pass, and the kernel's packed operand."""
        rows, columns = self._counts(reach), max(map(len, self._layout.passes(width)), default=0)
        travelling = rows.operands_received + rows.sums_sent + np.maximum(rows.operands_sent, rows.sums_received)
        operand = np.maximum(rows.vertices, rows.operands_received / max(1, self._column_parts - 1))
        return 4.0 * columns * travelling + self._scratch_row_bytes(columns) * operand

    def _scratch_row_bytes(self, columns: int) -> float:
        return 4.0 * min(columns, _PANEL_COLUMNS)
