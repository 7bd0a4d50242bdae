"""Peak resident memory by rank: the larger of what delivering the adjacency takes and what training holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dgcn.cost.random_graph import survey_sizes
from dgcn.cost.steps import Step
from dgcn.cost.survey import Exchange, Survey
from dgcn.layout import FEATURE_PANEL_WIDTH, Layout

_RUNTIME_BYTES = 220 << 20
"""Python, torch's CPU build and the transport: about 240 MiB in a fresh process, and 190 in a fork of --nproc."""
_VERTEX_BYTES = 100
"""Labels, masks, ids, degrees and scales."""
_PLAN_VERTEX_BYTES = 40
"""Each plan's own scales and row numbers."""
_PARAMETER_BYTES = 32
"""The weights, their gradients, Adam's moments, and the best and the initial weights."""
_POOL_SLACK = 1.2
"""The kernel keeps idle buffers mapped."""
_PANEL_COLUMNS = 64
"""Of the operand, which the kernel packs."""


def peak_memory(
    survey: Survey,
    layout: Layout,
    steps: list[Step],
    exchange: Callable[[int | None], Exchange],
    vertices: Callable[[int | None], np.ndarray],
) -> np.ndarray:
    model = _Memory(survey, layout, steps, exchange, vertices)
    return _RUNTIME_BYTES + _VERTEX_BYTES * vertices(None) + np.maximum(model.delivery(), model.training())


class _Memory:
    def __init__(
        self,
        survey: Survey,
        layout: Layout,
        steps: list[Step],
        exchange: Callable[[int | None], Exchange],
        vertices: Callable[[int | None], np.ndarray],
    ) -> None:
        self._sizes, self._workload, self._layout = survey.sizes, survey.workload, layout
        self._steps = [replace(step, reach=survey.pruned(step.reach)) for step in steps]
        self._exchange, self._vertices = exchange, vertices
        self._entry_bytes = 8 if survey.sizes.weighted else 4
        self._block_rows = layout.num_vertices / layout.shape.rows
        self._block_columns = layout.num_vertices / layout.shape.columns
        self._row_parts, self._column_parts = (
            1 + (size > 1) * (layout.panels(size) if survey.workload.overlap else 1)
            for size in (layout.shape.columns, layout.shape.rows)
        )

    def delivery(self) -> np.ndarray:
        """The slice's rows, their parts, the outgoing message and the block."""
        copies = 4 if self._layout.shape.columns > 1 else 1
        return copies * self._entry_bytes * self._exchange(None).entries + 24 * self._block_rows

    def training(self) -> np.ndarray:
        parameters = _PARAMETER_BYTES * sum(step.parameters for step in self._steps)
        # Beside its entries, a block has an offset for each row and a community for each row and column.
        block = self._entry_bytes * self._exchange(None).entries + 12 * self._block_rows + 4 * self._block_columns
        return parameters + block + self._features() + self._plans() + _POOL_SLACK * self._activations()

    def _features(self) -> np.ndarray:
        first, rows = self._steps[0], self._vertices(None)
        if first.kind == "constant product":
            pruned_copy = 0 if first.reach is None else self._vertices(first.reach)
            rows = rows * (1 if self._replaces_features else 2) + pruned_copy
        return rows * float(self._sizes.features * self._workload.value_bytes)

    @property
    def _replaces_features(self) -> bool:
        return self._workload.model == "gcn"

    def _plans(self) -> np.ndarray:
        """Every prepared copy of the block, and the room to make them one after another."""
        whole, symmetric = self._exchange(None), self._sizes.symmetric
        products = [step for step in self._steps if step.kind == "product"]
        directions = {step.reach: 1 for step in products}
        directions |= {step.reach: 2 for step in products if step.backward and not (step.reach is None and symmetric)}
        plans = [(self._exchange(reach), count) for reach, count in directions.items()]
        if self._workload.eval_every:
            validation = replace(self._sizes, train_share=self._sizes.validation_share)
            guess = survey_sizes(validation, self._workload)
            reaches = {guess.pruned(reach) for reach in range(len(products))} - {None}
            plans += [(guess.exchange(self._layout.shape, reach), 1) for reach in reaches]
        if None not in directions and (self._workload.eval_every or not plans):
            plans.append((whole, 1))

        def making(rows: Exchange, count: int) -> np.ndarray:
            tiles = self._row_parts * self._column_parts
            copies = (tiles > 1 or rows is not whole) + (count > 1 and not (symmetric and tiles == 1))
            return copies * self._entry_bytes * rows.entries / tiles + 16 * self._block_columns

        held = peak = np.zeros(len(whole.entries))
        for plan in plans:
            held = held + self._plan(*plan)
            peak = np.maximum(peak, held + making(*plan))
        return peak

    def _plan(self, rows: Exchange, directions: int) -> np.ndarray:
        own = self._vertices(None)
        height, width = own + rows.sums_sent, own + rows.operands_received
        # A block with long rows is stored mostly with 16-bit indices.
        index_bytes = 2.5 if self._sizes.entries >= 64 * self._sizes.vertices else 4.3
        tiles = (index_bytes + self._entry_bytes - 4) * rows.entries
        tiles += 6 * (height * self._column_parts + width * self._row_parts)
        routes = 8 * (rows.sent + rows.received) + 2 * (self._block_rows + self._block_columns)
        return directions * tiles + routes + _PLAN_VERTEX_BYTES * own

    def _activations(self) -> np.ndarray:
        """The most that is alive at any step: what earlier steps kept, and this one's input, output and buffers."""
        value_bytes, evaluates = self._workload.value_bytes, self._workload.eval_every > 0
        everything = self._vertices(None)
        kept = peak = before = before_on_all = np.zeros(len(everything))
        for step in self._steps:
            size = self._vertices(step.reach) * float(step.width * value_bytes)
            if step.kind == "constant product":
                width = min(step.width, FEATURE_PANEL_WIDTH) if self._replaces_features else step.width
                peak = self._buffers(None, width) + self._replaces_features * 4.0 * width * everything
                continue
            is_product = step.kind == "product"
            buffers = self._buffers(step.reach, step.width) if is_product else 0
            peak = np.maximum(peak, kept + before + size + buffers)
            if evaluates:  # the final scores take every vertex
                on_all = everything * float(step.width * value_bytes)
                peak = np.maximum(peak, before_on_all + on_all + (self._buffers(None, step.width) if is_product else 0))
                before_on_all = on_all
            kept, before = kept + step.kept * size, size
        return peak

    def _buffers(self, reach: int | None, width: int) -> np.ndarray:
        """Rows on their way out and in during one pass, and the kernel's packed operand."""
        rows, columns = self._exchange(reach), max(map(len, self._layout.passes(width)), default=0)
        travelling = rows.operands_received + rows.sums_sent + np.maximum(rows.operands_sent, rows.sums_received)
        packed = np.maximum(self._vertices(reach), rows.operands_received / max(1, self._column_parts - 1))
        return 4.0 * (columns * travelling + min(columns, _PANEL_COLUMNS) * packed)
