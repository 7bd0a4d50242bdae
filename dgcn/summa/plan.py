"""One direction of a stationary product: gather operand rows, multiply tile by tile, return partial sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Block, Kernel, Product
from dgcn.summa.epilogue import Epilogue
from dgcn.summa.routes import Route
from dgcn.summa.wire import Arrival, Wire

RowWork = Callable[[slice], None]


@dataclass(frozen=True)
class Terms:
    """An operator's vectors, as one direction of one product sees them."""

    left: Tensor | None
    right: Tensor | None
    diagonal: Tensor
    diagonal_rows: Tensor | None
    """Each result row's own row of the operand, or −1; None if they coincide."""


@dataclass(frozen=True)
class Plan:
    """A block cut into tiles. Part 0 of each axis is the rank's own slice, and part k is panel k of its route."""

    sources: Route
    targets: Route
    tiles: dict[tuple[int, int], Product]
    """By (target part, source part)."""
    early: frozenset[tuple[int, int]]
    """The tiles that are multiplied while operand rows travel. The others wait until partial sums do."""

    @classmethod
    def forward(cls, block: Block, rows: Route, columns: Route, kernel: Kernel) -> Plan:
        tiles, entries = {}, {}
        for row, column, tile, row_keys, column_keys in _cut(block, rows, columns, kernel):
            tiles[row, column], entries[row, column] = kernel.prepare(tile, row_keys, column_keys), tile.num_entries
        return cls(columns, rows, tiles, _early_tiles(entries, columns, rows))

    @classmethod
    def backward(cls, block: Block, rows: Route, columns: Route, kernel: Kernel) -> Plan:
        tiles, entries = {}, {}
        for row, column, tile, row_keys, column_keys in _cut(block, rows, columns, kernel):
            tiles[column, row] = kernel.prepare(kernel.transpose(tile), column_keys, row_keys)
            entries[column, row] = tile.num_entries
        return cls(rows, columns, tiles, _early_tiles(entries, rows, columns))

    def run(
        self,
        x: Tensor,
        out: Tensor,
        terms: Terms,
        epilogue: Epilogue,
        wire: Wire,
        produce: RowWork | None,
        consume: RowWork | None,
    ) -> None:
        """out = (diag(left)·A·diag(right) + diagonal)·x over the slices of all ranks, then the epilogue.

        `produce` writes a span of x's rows just before they leave, and `consume` hears when a span of `out` is final.
        Every gather ends before the first return starts, so only one group is ever busy, as NCCL requires.
        """
        kernel, timer = wire.kernel, wire.timer
        gathers: list[Arrival] = []
        if produce and not self.sources.panels:
            produce(slice(None))
        for panel in self.sources.panels:
            if produce:
                produce(panel.span)
            with timer.phase(self.sources.axis.phase):
                outgoing = kernel.take_rows(x, panel.matrix_rows, terms.right)
            gathers.append(wire.send(self.sources.axis, outgoing, panel.matrix_counts, panel.buffer_counts))
        last = len(gathers)
        operands = [x]
        results = [out, *(kernel.empty(len(panel.places), x.shape[1]) for panel in self.targets.panels)]

        def multiply(target: int, source: int) -> None:
            options: dict[str, Any] = {"accumulate": source > 0}
            if source == 0:
                options.update(column_scale=terms.right)
            if target == 0:
                options.update(row_scale=terms.left)
            if target == source == 0:
                options.update(diagonal=terms.diagonal, diagonal_rows=terms.diagonal_rows)
            if len(results) == 1 and source == last:
                options.update(vars(epilogue))
            with timer.phase("sparse product"):
                self.tiles[target, source].multiply(operands[source], results[target], **options)

        def complete(target: int) -> None:
            for source in range(last + 1):
                if (target, source) not in self.early:
                    multiply(target, source)

        for source, arrival in enumerate(gathers):
            for target in range(len(results)):
                if (target, source) in self.early:
                    multiply(target, source)
            operands.append(arrival())
        returns: list[Arrival] = []
        for target, panel in enumerate(self.targets.panels, 1):
            complete(target)
            outgoing = results[target].to(x.dtype)
            returns.append(wire.send(self.targets.axis, outgoing, panel.buffer_counts, panel.matrix_counts))
        complete(0)

        for panel, arrival in zip(self.targets.panels, returns, strict=True):
            sums = arrival().split(panel.matrix_counts)
            with timer.phase(self.targets.axis.phase):
                for rows, partial in zip(panel.matrix_rows.split(panel.matrix_counts), sums, strict=True):
                    kernel.add_rows(out, rows, partial, terms.left)
            with timer.phase("sparse product"):
                epilogue.rows(panel.span).apply(out[panel.span], kernel)
            if consume:
                consume(panel.span)
        if consume and not returns:
            consume(slice(None))


def _early_tiles(entries: dict[tuple[int, int], int], sources: Route, targets: Route) -> frozenset[tuple[int, int]]:
    """Share the work between the two exchanges in proportion to their rows.

    The sums that leave first are advanced first, and the rank's own, which never leave, last.
    """
    gathered, returned = sources.travelling_rows, targets.travelling_rows
    budget = sum(entries.values()) * gathered / max(1, gathered + returned)
    early: set[tuple[int, int]] = set()
    for target in (*range(1, len(targets.parts)), 0):
        for source in range(len(sources.panels)):
            if budget < entries[target, source] / 2:
                return frozenset(early)
            early.add((target, source))
            budget -= entries[target, source]
    return frozenset(early)


def _cut(block: Block, rows: Route, columns: Route, kernel: Kernel) -> Iterator[tuple[int, int, Block, Tensor, Tensor]]:
    for column, column_places in enumerate(columns.parts):
        column_map = None
        if len(column_places) < block.num_columns:
            column_map = torch.full((block.num_columns,), -1, dtype=torch.int32)
            column_map[column_places] = torch.arange(len(column_places), dtype=torch.int32)
        for row, row_places in enumerate(rows.parts):
            chosen = row_places if len(row_places) < block.num_rows else None
            whole = chosen is None and column_map is None
            tile = block if whole else kernel.select(block, chosen, column_map, len(column_places))
            yield row, column, tile, rows.axis.communities[row_places], columns.axis.communities[column_places]
