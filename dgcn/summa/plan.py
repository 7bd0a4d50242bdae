"""One direction of a stationary product: gather operand rows, multiply tile by tile, return partial sums."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dgcn.kernels import NO_EPILOGUE, Block, Epilogue, Product, Scales
from dgcn.kernels.blocks import inverse_of
from dgcn.summa.routes import Arrival, Route, RowWork
from dgcn.summa.set_up_cache import SetUpCache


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
    def cut(
        cls,
        block: Block,
        routes: tuple[Route, Route],
        keys: tuple[Tensor, Tensor],
        transposed: bool,
        prepare: Callable[[Block, Tensor, Tensor], Product],
        cache: SetUpCache | None,
    ) -> Plan:
        """There is a key for each row and each column of the block, and `prepare` gets each tile with its own."""
        (rows, columns), (row_keys, column_keys) = routes, keys
        kernel, tiles, entries = rows.wire.kernel, {}, {}

        def make(row_places: Tensor, column_places: Tensor, hints: tuple[Tensor, Tensor]) -> tuple[Product, int]:
            chosen = row_places if len(row_places) < block.num_rows else None
            renamed = inverse_of(column_places, block.num_columns) if len(column_places) < block.num_columns else None
            tile = kernel.select(block, chosen, renamed, len(column_places))
            tile, hints = (kernel.transpose(tile), hints[::-1]) if transposed else (tile, hints)
            return prepare(tile, *hints), tile.num_entries

        for column, column_places in enumerate(columns.parts):
            for row, row_places in enumerate(rows.parts):
                key = (column, row) if transposed else (row, column)
                hints = row_keys[row_places], column_keys[column_places]
                work = partial(make, row_places, column_places, hints)
                basis = block.values is None, transposed, row_places, column_places, *hints
                tiles[key], entries[key] = work() if cache is None else cache.tile(basis, work)
        sources, targets = (rows, columns) if transposed else (columns, rows)
        return cls(sources, targets, tiles, _early_tiles(entries, sources, targets))

    def run(
        self,
        x: Tensor,
        out: Tensor,
        scales: Scales,
        epilogue: Epilogue,
        bits: int,
        produce: RowWork | None,
        consume: RowWork | None,
    ) -> None:
        """out = epilogue((diag(left)·A·diag(right) + diagonal)·x), over the slices of all ranks.

        `produce` writes a span of x's rows just before they leave, and `consume` hears when a span of `out` is final.
        Every gather ends before the first return starts, so only one group is ever busy, as NCCL requires.
        """
        kernel, timer = self.sources.wire.kernel, self.sources.wire.timer
        gathers: list[Arrival] = []
        if produce and not self.sources.panels:
            produce(slice(None))
        for panel in self.sources.panels:
            if produce:
                produce(panel.span)
            gathers.append(self.sources.start_gather(panel, x, scales.right, bits))
        last = len(gathers)
        operands = [x]
        # Sums stay float32 until their last term is in.
        are_final = not (gathers or self.targets.panels)
        sums = out if are_final or out.dtype == torch.float32 else kernel.empty(len(out), x.shape[1])
        partial_type = torch.float32 if gathers else x.dtype
        results = [sums, *(kernel.empty(len(panel.places), x.shape[1], partial_type) for panel in self.targets.panels)]
        finishes_in_tile = len(results) == 1 and sums is out

        def multiply(target: int, source: int) -> None:
            # Rows that travel are scaled by their owners, so only the rank's own parts need it here.
            own = Scales(scales.left if target == 0 else None, scales.right if source == 0 else None)
            terms = scales if target == source == 0 else own
            finish = epilogue if finishes_in_tile and source == last else NO_EPILOGUE
            with timer.phase("sparse product"):
                self.tiles[target, source].multiply(operands[source], results[target], terms, finish, add=source > 0)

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
            if (part := results[target]).dtype != x.dtype:
                part = kernel.take_rows(part, None, None, kernel.empty(len(part), x.shape[1], x.dtype))
            returns.append(self.targets.start_reduce(panel, part, bits))
        complete(0)

        def finish(rows: slice) -> None:
            if not finishes_in_tile and (epilogue or sums is not out):
                with timer.phase("sparse product"):
                    kernel.activate(sums[rows], out[rows], epilogue.part(rows))
            if consume:
                consume(rows)

        for panel, arrival in zip(self.targets.panels, returns, strict=True):
            self.targets.finish_sum(panel, arrival, sums, scales.left)
            finish(panel.span)
        if not returns:
            finish(slice(None))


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
